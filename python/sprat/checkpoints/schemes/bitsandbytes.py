"""bitsandbytes' four-bit weights, whose blocks run through the flattened weight."""

import json
import math
from collections.abc import Mapping

import torch

from sprat.checkpoints.schemes.base import FLOATS, CheckpointScheme, Decoded, SavedLayer
from sprat.checkpoints.schemes.settings import Settings
from sprat.formats.regrouping import fitting_group_size
from sprat.formats.scheme import Scheme, UnsupportedError
from sprat.formats.spec import SCALES
from sprat.formats.value_tables import table_of

_KNOWN_KEYS = """quant_method load_in_4bit _load_in_4bit bnb_4bit_compute_dtype bnb_4bit_quant_type
    bnb_4bit_quant_storage bnb_4bit_use_double_quant llm_int8_skip_modules llm_int8_threshold
    llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight"""
_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
SCALES_PART = "weight.absmax"


def scheme(settings: Settings) -> CheckpointScheme:
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        raise UnsupportedError("sprat reads bitsandbytes' 4-bit weights, and not LLM.int8()")
    settings.refuse_others(_KNOWN_KEYS)
    return CheckpointScheme(lambda _, parts: bool({SCALES_PART, *_STATES} & {*parts}), _take_weight)


def state_of(name: str, parts: Mapping[str, torch.Tensor]) -> Settings:
    """A layer's own settings, which are JSON in a tensor of bytes."""
    if not (part := next(filter(parts.__contains__, _STATES), None)):
        raise ValueError(f"the checkpoint lacks tensor {name}.{_STATES[0]}")
    try:
        state = Settings(json.loads(bytes(parts[part].flatten().byte().tolist())))
    except ValueError as error:
        raise ValueError(f"{name}.{part} is damaged: {error}") from None
    if [*map(type, state.typed("shape", list))] != [int, int]:
        raise ValueError(f"{name}.{part} gives the shape {state['shape']}")
    return state


def _take_weight(layer: SavedLayer) -> Decoded:
    state, (n, k) = state_of(layer.names[0], layer.tensors), layer.shape
    layer.discard(*_STATES)
    if state["shape"] != [n, k]:
        raise ValueError(f"it was saved with the shape {state['shape']}, but the layer is {[n, k]}")
    block, element = _size(state, "blocksize"), state.one_of("quant_type", "nf4 fp4")
    size = fitting_group_size(Scheme.of("nf4"), math.gcd(block, k))
    scheme, table = Scheme.of("nf4", group_size=size, element=element), "weight.quant_map"
    values = layer.take(table, FLOATS, [16])
    if not torch.allclose(
        values, table_of(scheme.element, values.device).to(values.dtype), atol=1e-7
    ):
        raise UnsupportedError(f"its {table} does not hold the values of {element}")
    # For FSDP, the bytes may be saved as floats.
    width = layer.tensors["weight"].itemsize if "weight" in layer.tensors else 1
    pairs = layer.take("weight", [torch.uint8, *FLOATS], [n * k // 2 // width, 1]).view(torch.uint8)
    scales = _block_scales(layer, state, -(-n * k // block))[torch.arange(0, n * k, size) // block]
    return Decoded.of(layer, scheme, pairs >> 4 | pairs << 4, {SCALES: scales.view(n, -1)})


def _block_scales(layer: SavedLayer, state: Settings, count: int) -> torch.Tensor:
    """Nested ones are themselves quantized, in blocks."""
    if "nested_blocksize" not in state:
        return layer.take(SCALES_PART, FLOATS, [count]).float()
    block = _size(state, "nested_blocksize")
    codes = layer.take(SCALES_PART, [torch.uint8], [count])
    values = layer.take("weight.nested_quant_map", FLOATS, [256]).float()
    scales = layer.take("weight.nested_absmax", FLOATS, [-(-count // block)]).float()
    if not isinstance(offset := state.get("nested_offset"), int | float):
        raise ValueError(f"the setting nested_offset must be a number; got {offset!r}")
    return values[codes.int()] * scales[torch.arange(count) // block] + offset


def _size(state: Settings, key: str) -> int:
    if (size := state.typed(key, int)) < 1:
        raise ValueError(f"the setting {key} must be positive; got {size}")
    return size
