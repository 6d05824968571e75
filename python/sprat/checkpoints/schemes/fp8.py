"""The method "fp8" of DeepSeek, Qwen, Mistral, transformers and AutoFP8."""

from sprat.checkpoints.schemes import floats, qweight
from sprat.checkpoints.schemes.base import CheckpointScheme, Decoded, SavedLayer
from sprat.checkpoints.schemes.inputs import Inputs, with_inputs
from sprat.checkpoints.schemes.settings import FLOAT_CACHE, Settings

# `scale_fmt` has the inputs' scales rounded to powers of two. Leaving them is never coarser.
_KNOWN_KEYS = """fmt activation_scheme weight_block_size scale_fmt ignored_layers dequantize
    kv_cache_scheme modules_to_convert"""
_SCALES = ("weight_scale_inv", "weight_scale")  # Both multiply, whatever the first's name says.


def scheme(settings: Settings) -> CheckpointScheme:
    settings.refuse_others(f"{_KNOWN_KEYS} {qweight.KNOWN_KEYS}")  # auto-round adds its own.
    settings.one_of("fmt", "e4m3")
    block = (
        floats.block_of(settings, "weight_block_size") if "weight_block_size" in settings else None
    )
    is_fixed = settings.one_of("activation_scheme", "dynamic static") == "static"
    inputs = Inputs("float8", block[1] if block else 0, is_fixed)
    cache = (FLOAT_CACHE,) if settings.get("kv_cache_scheme") else ()

    def take_weight(layer: SavedLayer) -> Decoded:
        codes, part = layer.take("weight", [floats.E4M3], layer.shape), layer.name_of(*_SCALES)
        if cache:
            layer.discard("output_scale")
        if block:
            decoded = floats.fp8_by_block(layer, codes, part, block, inputs)
        else:
            decoded = floats.fp8_by_channel(layer, codes, part, inputs)
        return with_inputs(decoded, layer, inputs).with_caveats(cache)

    return CheckpointScheme(lambda _, parts: bool({*_SCALES} & {*parts}), take_weight)
