"""One compressed-tensors weight, in the format that holds it exactly."""

from dataclasses import replace
from typing import Any

import torch

from sprat.checkpoints.schemes import floats, integers
from sprat.checkpoints.schemes.base import Decoded, SavedLayer
from sprat.checkpoints.schemes.floats import E4M3, NVFP4_BLOCK
from sprat.checkpoints.schemes.inputs import Inputs, with_inputs
from sprat.checkpoints.schemes.integers import words_for
from sprat.checkpoints.schemes.settings import Settings
from sprat.formats import sparsity
from sprat.formats.bits import pack_bits, unpack_bits
from sprat.formats.elements import FLOAT_ELEMENTS, SCALE_DTYPES
from sprat.formats.scheme import Scheme, UnsupportedError
from sprat.formats.spec import CHANNEL_SCALES, POSITIONS, SCALES

_MX_BLOCK = 32


def take_pruned(layer: SavedLayer) -> Decoded:
    if "bitmask" not in layer.tensors:
        raise ValueError(f"the checkpoint lacks tensor {layer.names[0]}.bitmask")
    values = _values(layer, *SCALE_DTYPES)
    return _decoded(layer, "w16a16", values, {}, element=FLOAT_ELEMENTS[values.dtype].label)


def take_quantized(layer: SavedLayer, weights: Settings, input_settings: Settings) -> Decoded:
    strategy = weights.one_of("strategy", "tensor channel group tensor_group block")
    is_grouped = strategy.endswith("group") or "strategy" not in weights
    size = weights.typed("group_size", int, -1) if is_grouped else -1
    kind, inputs = _kind(weights), _inputs(input_settings)
    layer.discard("input_zero_point", *["weight_zero_point"] * kind.startswith("float"))  # Zeros.
    if strategy == "block" and kind != "float8":
        raise UnsupportedError(f"sprat has no format for {kind} weights in blocks")
    if strategy == "block":
        block = floats.block_of(weights, "block_structure")
        decoded = floats.fp8_by_block(layer, _dense_fp8(layer), "weight_scale", block, inputs)
    elif kind.startswith("int"):
        decoded = _integers(layer, weights, size, inputs)
    else:
        decoded = _floats(layer, kind, size, inputs)
    return with_inputs(decoded, layer, inputs)


def _kind(numbers: Settings) -> str:
    return f"{numbers.word('type', 'int')}{numbers.typed('num_bits', int, 8)}"


def _inputs(settings: Settings) -> Inputs:
    if not settings:
        return Inputs()
    size, is_fixed = (
        max(settings.typed("group_size", int, 0), 0),
        settings.word("dynamic") != "true",
    )
    return Inputs(_kind(settings), size, is_fixed, settings.typed("symmetric", bool, True))


def _floats(layer: SavedLayer, kind: str, size: int, inputs: Inputs) -> Decoded:
    n, k = layer.shape
    has_exponents = any(t.dtype == torch.uint8 for p, t in layer.tensors.items() if p == SCALES)
    if (kind, size) == ("float4", NVFP4_BLOCK):
        overall = layer.take_spread("weight_global_scale").float().reciprocal()
        return floats.nvfp4(layer, "weight_packed", overall, inputs)
    if kind in ("float4", "float8") and size == _MX_BLOCK and has_exponents:
        packed = ("weight_packed", [torch.uint8], [n, -(-k // 2)])
        codes = _values(layer, E4M3) if kind == "float8" else layer.take(*packed)
        scales = {SCALES: layer.take("weight_scale", [torch.uint8], [n, -(-k // size)])}
        return _decoded(
            layer, f"mxfp{kind[-1]}{'' if inputs.are(kind, size) else 'a16'}", codes, scales
        )
    if kind != "float8":
        raise UnsupportedError(f"sprat has no format for {kind} weights in groups of {size}")
    if size != -1:
        block = (1, integers.group_width(size, k))
        return floats.fp8_by_block(layer, _dense_fp8(layer), "weight_scale", block, inputs)
    if "bitmask" in layer.tensors and inputs.are("float8"):
        scales = {CHANNEL_SCALES: layer.take_spread("weight_scale").float()}
        return _decoded(layer, "fp8", _values(layer, E4M3, torch.int8), scales)
    return floats.fp8_by_channel(layer, _dense_fp8(layer), "weight_scale", inputs)


def _dense_fp8(layer: SavedLayer) -> torch.Tensor:
    """With zeros for what was pruned. Sparse files keep FP8 as bytes."""
    if "bitmask" not in layer.tensors:
        return _values(layer, E4M3)
    codes, k = _values(layer, E4M3, torch.int8).view(torch.uint8), layer.shape[1]
    positions: Any = _positions(layer)
    return sparsity.scatter_kept(codes, sparsity.unpack_positions(positions, k // 4), k)


def _integers(layer: SavedLayer, weights: Settings, size: int, inputs: Inputs) -> Decoded:
    (n, k), bits = layer.shape, int(weights.one_of("num_bits", "8 4 3 2"))
    width, part, zeros = integers.group_width(size, k), "weight_zero_point", None
    groups = -(-k // width)
    if "weight_packed" in layer.tensors:
        _check_shape(layer, "weight_shape")
        codes = _bit_streams(layer, "weight_packed", bits, n, k)
    else:
        codes = pack_bits(_unsigned(_values(layer, torch.int8), bits), bits)
    # Zero points are packed down the channels, or in older files not at all.
    if part in layer.tensors and layer.tensors[part].dtype == torch.int8:
        zeros = _unsigned(layer.take_spread(part, groups, [torch.int8]), bits)
    elif part in layer.tensors or not weights.typed("symmetric", bool, True):
        zeros = unpack_bits(_bit_streams(layer, part, bits, groups, n, axis=0), bits, n)[:, :n].T
    shuffled = weights.word("actorder") in ("true", "group", "dynamic")
    order = integers.input_order(layer, "weight_g_idx", width, shuffled)
    scales, format = layer.take_spread("weight_scale", groups), f"w{bits}a{inputs.kind[3:]}"
    is_plain = groups == 1 and (zeros is None or (zeros == 1 << bits - 1).all())
    if is_plain and inputs.are(inputs.kind) and format in ("w8a8", "w4a8", "w4a4"):
        codes = codes[:, : -(-k * bits // 8)]
        return _decoded(layer, format, codes, {CHANNEL_SCALES: scales.float()}, group_size=None)
    weight = integers.decoded(
        layer, bits, width, codes, scales, zeros, order, _positions(layer)
    ).weight
    if weight.format == "w4a16" and not weight.spec.scheme.zero_point and inputs.are("float8"):
        scheme = Scheme.of("w4afp8", group_size=weight.spec.scheme.group_size)
        weight = replace(weight, spec=replace(weight.spec, scheme=scheme))
    return Decoded(weight)


def _bit_streams(
    layer: SavedLayer, part: str, bits: int, rows: int, count: int, axis: int = 1
) -> torch.Tensor:
    """Rows of `count` fields, from words that run along `axis`.

    Older releases kept each field within a word, and so left two bits of it empty with 3 bits.
    """
    per_word, running = 32 // bits, words_for(count, bits)
    whole = -(-count // per_word)
    if 32 % bits and whole == running > 1:
        raise ValueError(f"with {count} fields a row, the two layouts of {part} look alike")
    is_old = (
        whole != running and whole in layer.tensors.get(part, torch.empty(0)).shape[axis : axis + 1]
    )
    shape = [whole if is_old else running, rows][:: -1 if axis else 1]
    words = layer.take(part, [torch.int32], shape).movedim(axis, 1)
    if not is_old:
        return integers.bytes_of(words)
    fields = integers.fields_of(words.reshape(-1, 1), bits, per_word)
    return pack_bits(fields.reshape(rows, -1)[:, :count], bits)


def _decoded(
    layer: SavedLayer, format: str, codes: torch.Tensor, parts: Any, **how: Any
) -> Decoded:
    if (positions := _positions(layer)) is not None:
        format, parts = f"{format}-2:4", parts | {POSITIONS: positions}
    return Decoded.of(layer, Scheme.of(format, **how), codes, parts)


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


def _unsigned(values: torch.Tensor, bits: int) -> torch.Tensor:
    middle = 1 << bits - 1
    if not -middle <= int(values.min()) <= int(values.max()) < middle:
        raise ValueError(f"it holds values that do not fit in {bits} bits")
    return values.view(torch.uint8) + middle
