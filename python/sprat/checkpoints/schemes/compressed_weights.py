"""One compressed-tensors weight, in the format that holds it exactly."""

from typing import Any

import torch

from sprat.checkpoints.schemes import integers
from sprat.checkpoints.schemes.base import FLOATS, Decoded, SavedLayer
from sprat.checkpoints.schemes.integers import words_for
from sprat.checkpoints.schemes.settings import Settings
from sprat.formats import sparsity
from sprat.formats.bits import pack_bits, unpack_bits
from sprat.formats.elements import FLOAT_ELEMENTS, SCALE_DTYPES
from sprat.formats.scheme import Scheme, UnsupportedError
from sprat.formats.spec import CHANNEL_SCALES, CODES, POSITIONS, SCALES, WeightSpec
from sprat.formats.weight import QuantizedWeight

_E4M3, _NVFP4_BLOCK, _MX_BLOCK = torch.float8_e4m3fn, 16, 32


def take_pruned(layer: SavedLayer) -> Decoded:
    if "bitmask" not in layer.tensors:
        raise ValueError(f"the checkpoint lacks tensor {layer.names[0]}.bitmask")
    values = _values(layer, *SCALE_DTYPES)
    return _decoded(layer, "w16a16", values, {}, element=FLOAT_ELEMENTS[values.dtype].label)


def take_quantized(layer: SavedLayer, weights: Settings, inputs: Settings) -> Decoded:
    strategy = weights.one_of("strategy", "tensor channel group tensor_group")
    is_grouped = strategy.endswith("group") or "strategy" not in weights
    size = weights.typed("group_size", int, -1) if is_grouped else -1
    # A scale for each token is finer than a fixed one, but not than groups or zero points.
    by_token = (
        "" if inputs.get("group_size") or inputs.get("symmetric") is False else _label(inputs)
    )
    if weights.word("type", "int") == "int":
        decoded = _integers(layer, weights, size, by_token)
    else:
        decoded = _floats(layer, _label(weights), size, _label(inputs))
    layer.discard("input_scale", "input_zero_point", "input_global_scale")
    scheme = decoded.weight.spec.scheme
    in_float = scheme.format.startswith("fp8") and by_token != "float8"
    if inputs and (in_float or not (scheme.input_element or scheme.has_mx_inputs)):
        caveat = f"layers that were made for {_label(inputs)} inputs run with 16-bit ones"
        decoded = decoded._replace(caveats=(caveat,))
    return decoded._replace(in_float=in_float)


def _label(numbers: Settings) -> str:
    return f"{numbers.word('type', 'int')}{numbers.typed('num_bits', int, 8)}" if numbers else ""


def _floats(layer: SavedLayer, kind: str, size: int, inputs: str) -> Decoded:
    n, k = layer.shape
    layer.discard("weight_zero_point")  # Floats have none, but some writers save the zeros.
    if (kind, size) == ("float8", -1):
        # Sparse files keep FP8 as bytes.
        codes = _values(layer, _E4M3, *[torch.int8] * ("compressed" in layer.tensors))
        return _decoded(
            layer, "fp8", codes, {CHANNEL_SCALES: _spread(layer, "weight_scale").float()}
        )
    if (kind, size) not in (("float4", _NVFP4_BLOCK), ("float4", _MX_BLOCK), ("float8", _MX_BLOCK)):
        raise UnsupportedError(f"sprat has no format for {kind} weights in groups of {size}")
    packed = ("weight_packed", [torch.uint8], [n, -(-k // 2)])
    codes = _values(layer, _E4M3) if kind == "float8" else layer.take(*packed)
    dtype = torch.uint8 if size == _MX_BLOCK else _E4M3
    scales = {SCALES: layer.take("weight_scale", [dtype], [n, -(-k // size)]).view(torch.uint8)}
    if size == _MX_BLOCK:
        return _decoded(layer, f"mxfp{kind[-1]}{'' if inputs == kind else 'a16'}", codes, scales)
    scales[CHANNEL_SCALES] = _spread(layer, "weight_global_scale").float().reciprocal()
    return _decoded(layer, "nvfp4a16", codes, scales)


def _integers(layer: SavedLayer, weights: Settings, size: int, inputs: str) -> Decoded:
    (n, k), bits = layer.shape, int(weights.one_of("num_bits", "8 4"))
    width, part, zeros = integers.group_width(size, k), "weight_zero_point", None
    groups = -(-k // width)
    if "weight_packed" in layer.tensors:
        _check_shape(layer, "weight_shape")
        codes = integers.bytes_of(
            layer.take("weight_packed", [torch.int32], [n, words_for(k, bits)])
        )
    else:
        codes = pack_bits(_unsigned(_values(layer, torch.int8), bits), bits)
    # Zero points are packed down the channels, or in older files not at all.
    if part in layer.tensors and layer.tensors[part].dtype == torch.int8:
        zeros = _unsigned(_spread(layer, part, groups, [torch.int8]), bits)
    elif part in layer.tensors or not weights.typed("symmetric", bool, True):
        words = layer.take(part, [torch.int32], [words_for(n, bits), groups])
        zeros = integers.fields_of(words.T, bits, n).T
    shuffled = weights.word("actorder") in ("true", "group", "dynamic")
    order = integers.input_order(layer, "weight_g_idx", width, shuffled)
    scales, format = _spread(layer, "weight_scale", groups), f"w{bits}a{inputs.removeprefix('int')}"
    is_plain = groups == 1 and (zeros is None or (zeros == 1 << bits - 1).all())
    if is_plain and format in ("w8a8", "w4a8", "w4a4"):
        codes = codes[:, : -(-k * bits // 8)]
        return _decoded(layer, format, codes, {CHANNEL_SCALES: scales.float()}, group_size=None)
    return integers.decoded(layer, bits, width, codes, scales, zeros, order, _positions(layer))


def _decoded(
    layer: SavedLayer, format: str, codes: torch.Tensor, parts: Any, **how: Any
) -> Decoded:
    if (positions := _positions(layer)) is not None:
        format, parts = f"{format}-2:4", parts | {POSITIONS: positions}
    spec = WeightSpec.of(Scheme.of(format, **how), *layer.shape)
    codes = codes.view(torch.uint8).reshape(spec.parts()[CODES].shape)
    return Decoded(QuantizedWeight(spec, parts | {CODES: codes}))


def _values(layer: SavedLayer, *dtypes: torch.dtype) -> torch.Tensor:
    """A number for each weight, or for each one that pruning kept."""
    if "bitmask" not in layer.tensors:
        return layer.take("weight", dtypes, layer.shape)
    _check_shape(layer, "shape")
    return layer.take("compressed", dtypes, [layer.shape[0], layer.shape[1] // 2])


def _check_shape(layer: SavedLayer, part: str) -> None:
    if part in layer.tensors:
        shape = layer.take(part, [torch.int64, torch.int32], [2], [2, 1]).tolist()
        if shape != list(layer.shape):
            raise ValueError(f"{part} is {shape}, but the layer is {list(layer.shape)}")


def _positions(layer: SavedLayer) -> torch.Tensor | None:
    if "bitmask" not in layer.tensors:
        return None
    n, k = layer.shape
    masks = unpack_bits(layer.take("bitmask", [torch.uint8], [n, -(-k // 8)]), 4, -(-k // 4))
    bits = torch.arange(16)[:, None] >> torch.arange(4) & 1
    first, second = sparsity.top_two(bits.float()).T
    nibbles = (first | second << 2).where(bits.sum(1) == 2, 0).to(torch.uint8)[masks.int()]
    if k % 4 or not nibbles.all():
        raise ValueError("its bitmask does not keep two of every four weights")
    return pack_bits(torch.nn.functional.pad(nibbles, (0, k // 4 % 2), value=0b0100), 4)


def _spread(layer: SavedLayer, part: str, groups: int = 1, dtypes: Any = FLOATS) -> torch.Tensor:
    """[N, groups], from a number for each group or one for the whole weight."""
    if groups == 1 and part in layer.tensors and layer.tensors[part].numel() == 1:
        return layer.take(part, dtypes, [1, 1], [1], []).repeat(layer.shape[0], 1)
    return layer.take(part, dtypes, [layer.shape[0], groups])


def _unsigned(values: torch.Tensor, bits: int) -> torch.Tensor:
    middle = 1 << bits - 1
    if not -middle <= int(values.min()) <= int(values.max()) < middle:
        raise ValueError(f"it holds values that do not fit in {bits} bits")
    return values.view(torch.uint8) + middle
