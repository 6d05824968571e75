"""compressed-tensors, as llmcompressor writes it: which of its schemes each layer has."""

from sprat.checkpoints.foreign.compressed_weights import read_weight
from sprat.checkpoints.foreign.settings import Settings, starts_with
from sprat.checkpoints.reader import SavedLayer
from sprat.checkpoints.tensors import LayerTensors

_LAYOUTS = (
    "dense",
    "mixed-precision",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "sparse-24-bitmask",
)


class CompressedTensorsReader:
    def __init__(self, settings: Settings) -> None:
        if settings.is_set("transform_config"):
            raise ValueError("it has a transform_config, and sprat does not apply transforms")
        groups = settings.get("config_groups", dict, {}).values()
        self._groups = [Settings(group, settings.source) for group in groups]
        for part in (settings, settings.section("sparsity_config"), *self._groups):
            if (layout := part.word("format", "dense")) not in _LAYOUTS:
                raise ValueError(f"sprat cannot read the compressed-tensors format {layout!r}")
        status = settings.word("quantization_status", "compressed")
        if self._groups and status != "compressed" and settings.word("format", "dense") == "dense":
            raise ValueError(f"its weights are {status}, and still in float; save it compressed")
        self._ignored = settings.names("ignore", [])
        self._has_cache_scheme = settings.is_set("kv_cache_scheme")

    def read(self, layer: LayerTensors) -> SavedLayer | None:
        quantized = layer.has("weight_scale") or layer.has("weight_packed")
        if not quantized and not layer.has("compressed"):
            return None
        saved = read_weight(layer, self._group_of(layer) if quantized else None)
        if self._has_cache_scheme:
            cache = "the KV cache stays in float"
            return saved._replace(caveat=f"{saved.caveat}, and {cache}" if saved.caveat else cache)
        return saved

    def _group_of(self, layer: LayerTensors) -> Settings:
        if any(_match(target, layer) for target in self._ignored):
            raise ValueError("it is quantized, but the config ignores it")
        matches = [
            (rank, target, group)
            for group in self._groups
            for target in group.names("targets", [])
            if (rank := _match(target, layer))
        ]
        if not matches:
            raise ValueError("it is quantized, but none of the config_groups targets it")
        return min(matches, key=lambda match: match[:2])[2]


def _match(target: str, layer: LayerTensors) -> int:
    """0 if it does not. An exact name goes before a regular expression, and that before a class."""
    if target.startswith("re:"):
        return 2 * starts_with(target.removeprefix("re:"), layer.saved_name)
    return 1 if target == layer.saved_name else 3 * (target in (layer.class_name, "Module"))
