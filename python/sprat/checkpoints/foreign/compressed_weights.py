"""One compressed-tensors weight, in the format that holds it exactly."""

import torch

from sprat.checkpoints.foreign import integers
from sprat.checkpoints.foreign.settings import Settings
from sprat.checkpoints.reader import SavedLayer
from sprat.checkpoints.tensors import FLOATS, LayerTensors
from sprat.formats import sparsity
from sprat.formats.bits import pack_bits, unpack_bits
from sprat.formats.elements import FLOAT_ELEMENTS, SCALE_DTYPES
from sprat.formats.scheme import Scheme
from sprat.formats.stored import CHANNEL_SCALES, CODES, POSITIONS, SCALES, StoredWeight, WeightSpec

_FP8 = (torch.float8_e4m3fn, torch.int8)  # Sparse files keep FP8 as bytes.
_NVFP4_BLOCK, _MX_BLOCK = 16, 32


def read_weight(layer: LayerTensors, group: Settings | None) -> SavedLayer:
    """`group` is the layer's entry in `config_groups`. A weight that is only pruned has none."""
    if group is None:
        values = _values(layer, SCALE_DTYPES)
        element = FLOAT_ELEMENTS[values.dtype].label
        return _layer(layer, "w16a16", {CODES: values.view(torch.uint8)}, element=element)
    if group.is_set("output_activations"):
        raise ValueError("its outputs are quantized, which sprat does not do")
    weights = group.section("weights")
    strategy = weights.word("strategy", "group" if "group_size" in weights else "tensor")
    if strategy not in ("tensor", "channel", "group", "tensor_group"):
        raise ValueError(f"sprat cannot run weights that are scaled by {strategy}")
    size = weights.get("group_size", int) if strategy.endswith("group") else -1
    inputs = group.section("input_activations") if "input_activations" in group else None
    kind, bits = weights.word("type", "int"), weights.get("num_bits", int, 8)
    if kind == "int":
        saved = _integer(layer, weights, size, _label(inputs))
    elif (kind, bits, size) == ("float", 8, -1):
        saved = _layer(layer, "fp8", {CODES: _fp8(layer), CHANNEL_SCALES: _channel_scales(layer)})
    elif (kind, bits, size) == ("float", 4, _NVFP4_BLOCK):
        saved = _nvfp4(layer)
    elif (kind, size) == ("float", _MX_BLOCK) and bits in (4, 8):
        saved = _mx(layer, bits, _label(inputs) == _label(weights))
    else:
        raise ValueError(f"sprat has no format for {kind}{bits} weights in groups of {size}")
    layer.pass_over("input_scale", "input_zero_point", "input_global_scale")
    return saved._replace(caveat=_rounding_caveat(saved.stored.spec.scheme, inputs))


def _label(numbers: Settings | None) -> str:
    return f"{numbers.word('type', 'int')}{numbers.get('num_bits', int, 8)}" if numbers else "float"


def _rounding_caveat(scheme: Scheme, inputs: Settings | None) -> str | None:
    """Scales for each token are finer than a fixed one, so that difference is not reported."""
    element = scheme.element if scheme.has_mx_inputs else scheme.input_element
    kind = "int" if element.is_integral else "float"
    ours, theirs = f"{kind}{element.bits}" if element else "float", _label(inputs)
    if inputs and not inputs.get("symmetric", bool, True):
        theirs = f"asymmetric {theirs}"
    if ours == theirs:
        return None
    return f"layers that were made for {theirs} inputs run as {scheme.format}, with {ours} inputs"


def _layer(
    layer: LayerTensors, format: str, tensors: dict[str, torch.Tensor], **options: str | None
) -> SavedLayer:
    if layer.has("compressed"):
        format, tensors = f"{format}-2:4", tensors | {POSITIONS: _positions(layer)}
    scheme = Scheme.of(format, **options)  # type: ignore[arg-type]
    spec = WeightSpec.of(scheme, layer.out_features, layer.in_features)
    codes = tensors[CODES].reshape(spec.parts()[CODES].shape)
    return SavedLayer(StoredWeight(spec, tensors | {CODES: codes}))


def _values(layer: LayerTensors, dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
    """A number for each weight, or for each one that pruning kept."""
    n, k = layer.out_features, layer.in_features
    if not layer.has("compressed"):
        return layer.read("weight", dtypes, [n, k])
    _check_shape(layer, "shape")
    return layer.read("compressed", dtypes, [n, k // 2])


def _check_shape(layer: LayerTensors, part: str) -> None:
    expected = [layer.out_features, layer.in_features]
    if layer.has(part):
        shape = layer.read(part, [torch.int64, torch.int32], [2], [2, 1]).tolist()
        if shape != expected:
            raise ValueError(f"{part} is {shape}, but the layer is {expected}")


def _positions(layer: LayerTensors) -> torch.Tensor:
    n, k = layer.out_features, layer.in_features
    masks = unpack_bits(layer.read("bitmask", [torch.uint8], [n, -(-k // 8)]), 4, -(-k // 4))
    bits = torch.arange(16)[:, None] >> torch.arange(4) & 1
    first, second = sparsity.top_two(bits.float()).T
    nibbles = (first | second << 2).where(bits.sum(1) == 2, 0).to(torch.uint8)[masks.int()]
    if k % 4 or not nibbles.all():
        raise ValueError("its bitmask does not keep two of every four weights")
    return pack_bits(torch.nn.functional.pad(nibbles, (0, k // 4 % 2), value=0b0100), 4)


def _channel_scales(layer: LayerTensors) -> torch.Tensor:
    return _scales(layer, 1).float().contiguous()


def _scales(layer: LayerTensors, groups: int) -> torch.Tensor:
    return _spread(layer, "weight_scale", FLOATS, groups)


def _spread(
    layer: LayerTensors, part: str, dtypes: tuple[torch.dtype, ...], groups: int
) -> torch.Tensor:
    """[N, groups], from a number for each group or one for the whole weight."""
    n = layer.out_features
    if groups == 1 and layer.entry(part).shape in ((), (1,)):
        return layer.read(part, dtypes, [1, 1], [1], []).expand(n, 1)
    return layer.read(part, dtypes, [n, groups])


def _fp8(layer: LayerTensors) -> torch.Tensor:
    layer.pass_over("weight_zero_point")  # Floats have none, but some writers save the zeros.
    return _values(layer, _FP8 if layer.has("compressed") else _FP8[:1]).view(torch.uint8)


def _nibbles(layer: LayerTensors) -> torch.Tensor:
    return layer.read(
        "weight_packed", [torch.uint8], [layer.out_features, -(-layer.in_features // 2)]
    )


def _block_scales(layer: LayerTensors, dtype: torch.dtype, block: int) -> torch.Tensor:
    shape = [layer.out_features, -(-layer.in_features // block)]
    return layer.read("weight_scale", [dtype], shape).view(torch.uint8)


def _mx(layer: LayerTensors, bits: int, rounds_inputs: bool) -> SavedLayer:
    tensors = {
        CODES: _nibbles(layer) if bits == 4 else _fp8(layer),
        SCALES: _block_scales(layer, torch.uint8, _MX_BLOCK),
    }
    return _layer(layer, f"mxfp{bits}" if rounds_inputs else f"mxfp{bits}a16", tensors)


def _nvfp4(layer: LayerTensors) -> SavedLayer:
    divisor = _spread(layer, "weight_global_scale", FLOATS, 1)
    tensors = {
        CODES: _nibbles(layer),
        SCALES: _block_scales(layer, torch.float8_e4m3fn, _NVFP4_BLOCK),
        CHANNEL_SCALES: divisor.float().reciprocal(),
    }
    return _layer(layer, "nvfp4a16", tensors)


def _integer(layer: LayerTensors, weights: Settings, size: int, inputs: str) -> SavedLayer:
    bits = integers.checked_bits(weights.get("num_bits", int, 8))
    width = integers.group_width(size, layer)
    groups = -(-layer.in_features // width)
    codes, zeros = _integer_codes(layer, bits), None
    if layer.has("weight_zero_point") or not weights.get("symmetric", bool, True):
        zeros = _zero_points(layer, bits, groups)
    plain_channels = groups == 1 and (zeros is None or bool((zeros == 1 << bits - 1).all()))
    format = f"w{bits}a{inputs.removeprefix('int')}"
    if plain_channels and format in ("w8a8", "w4a8", "w4a4"):
        tensors = {CODES: codes, CHANNEL_SCALES: _channel_scales(layer)}
        return _layer(layer, format, tensors, group_size=None)
    order = integers.input_order(layer, "weight_g_idx", width)
    positions = _positions(layer) if layer.has("compressed") else None
    scales = _scales(layer, groups)
    return integers.integer_layer(layer, bits, width, codes, scales, zeros, order, positions)


def _unsigned(values: torch.Tensor, bits: int, part: str) -> torch.Tensor:
    middle = 1 << bits - 1
    if not -middle <= int(values.min()) <= int(values.max()) < middle:
        raise ValueError(f"{part} holds values that do not fit in {bits} bits")
    return values.view(torch.uint8) + middle


def _integer_codes(layer: LayerTensors, bits: int) -> torch.Tensor:
    n, k = layer.out_features, layer.in_features
    if not layer.has("weight_packed"):
        return pack_bits(_unsigned(_values(layer, (torch.int8,)), bits, "weight"), bits)
    _check_shape(layer, "weight_shape")
    words = layer.read("weight_packed", [torch.int32], [n, integers.words_for(k, bits)])
    return integers.bytes_of(words)[:, : -(-k * bits // 8)]


def _zero_points(layer: LayerTensors, bits: int, groups: int) -> torch.Tensor:
    """They are packed down the channels, or in older files not at all."""
    part, n = "weight_zero_point", layer.out_features
    if layer.entry(part).dtype == torch.int8:
        return _unsigned(_spread(layer, part, (torch.int8,), groups), bits, part)
    words = layer.read(part, [torch.int32], [integers.words_for(n, bits), groups])
    return integers.fields_of(words.T, bits, n).T
