"""NVIDIA's Model Optimizer."""

from sprat.checkpoints.schemes import floats
from sprat.checkpoints.schemes.base import CheckpointScheme, Decoded, SavedLayer
from sprat.checkpoints.schemes.inputs import Inputs, with_inputs
from sprat.checkpoints.schemes.settings import FLOAT_CACHE, Settings

_INPUTS = {
    "fp8": Inputs("float8", is_fixed=True),
    "fp8_per_channel_per_token": Inputs("float8"),
    "nvfp4": Inputs("float4", floats.NVFP4_BLOCK, is_fixed=True),
    "w4a16_nvfp4": Inputs(),
}
# `config_groups` repeats `quant_algo` in compressed-tensors' words.
_KNOWN_KEYS = """quant_method quant_library producer quantization quant_algo group_size ignore
    exclude_modules config_groups kv_cache_quant_algo kv_cache_scheme"""


def scheme(settings: Settings) -> CheckpointScheme:
    settings = Settings(settings, settings.section("quantization"))  # hf_quant_config.json's.
    settings.refuse_others(_KNOWN_KEYS)
    settings.setdefault("quant_algo", "none")
    algorithm = settings.one_of("quant_algo", " ".join(_INPUTS))
    has_cache = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")

    def take_weight(layer: SavedLayer) -> Decoded:
        inputs = _INPUTS[algorithm]
        layer.discard("k_scale", "v_scale")
        if "nvfp4" in algorithm:
            overall = layer.take_spread("weight_scale_2").float()
            decoded = floats.nvfp4(layer, "weight", overall, inputs)
        else:
            codes = layer.take("weight", [floats.E4M3], layer.shape)
            decoded = floats.fp8_by_channel(layer, codes, "weight_scale", inputs)
        return with_inputs(decoded, layer, inputs).with_caveats([FLOAT_CACHE] * bool(has_cache))

    return CheckpointScheme(lambda _, parts: "weight_scale" in parts, take_weight)
