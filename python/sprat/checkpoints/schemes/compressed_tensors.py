"""compressed-tensors, as llmcompressor writes it: which of its groups each layer is in."""

from sprat.checkpoints.schemes.base import CheckpointScheme, Decoded, SavedLayer
from sprat.checkpoints.schemes.compressed_weights import take_pruned, take_quantized
from sprat.checkpoints.schemes.settings import FLOAT_CACHE, Settings, matches

_LAYOUTS = """dense mixed-precision naive-quantized int-quantized float-quantized pack-quantized
    mxfp4-pack-quantized mxfp8-quantized nvfp4-pack-quantized sparse-24-bitmask"""
_KNOWN_KEYS = """quant_method format version config_groups ignore sparsity_config kv_cache_scheme
    quantization_status global_compression_ratio run_compressed provider
    targets weights input_activations output_activations type num_bits symmetric strategy
    group_size block_structure dynamic actorder scale_dtype zp_dtype observer observer_kwargs"""
_CODES = {"weight_scale", "weight_packed"}


def scheme(settings: Settings) -> CheckpointScheme:
    groups = [*map(Settings, settings.typed("config_groups", dict, {}).values())]
    for part in (settings, settings.section("sparsity_config"), *groups):
        part.one_of("format", _LAYOUTS)
    numbers = [group.section(key) for group in groups for key in ("weights", "input_activations")]
    for part in (settings, *groups, *numbers):
        part.refuse_others(_KNOWN_KEYS)
    if groups and settings.word("format", "dense") == "dense":  # Its weights are still in float.
        settings.one_of("quantization_status", "compressed")
    cache = (FLOAT_CACHE,) if settings.get("kv_cache_scheme") else ()

    def take_weight(layer: SavedLayer) -> Decoded:
        if _CODES.isdisjoint(layer.tensors):
            return take_pruned(layer)
        if any(_rank(str(target), layer) for target in settings.typed("ignore", list, [])):
            raise ValueError("it is quantized, but the config ignores it")
        targets = {
            str(t): g for g in groups[::-1] if "weights" in g for t in g.typed("targets", list, [])
        }
        if not (found := [(rank, t) for t in targets if (rank := _rank(t, layer))]):
            raise ValueError("it is quantized, but none of the config_groups targets it")
        group = targets[min(found)[1]]
        # The first writers gave a cache's scales to the outputs of the layers that fill it.
        if cache and layer.names[0].endswith(("k_proj", "v_proj")):
            layer.discard("output_scale", "output_zero_point")
        elif group.get("output_activations"):
            raise ValueError("its outputs are quantized, which sprat does not do")
        decoded = take_quantized(
            layer, group.section("weights"), group.section("input_activations")
        )
        return decoded.with_caveats(cache)

    return CheckpointScheme(lambda _, parts: bool({*_CODES, "compressed"} & {*parts}), take_weight)


def _rank(target: str, layer: SavedLayer) -> int:
    """0 if it does not match. An exact name goes before a pattern, and that before a class."""
    if target.startswith("re:"):
        return 2 * matches(target.removeprefix("re:"), layer.names)
    return 1 if target in layer.names else 3 * (target in layer.classes)
