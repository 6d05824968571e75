"""sprat's own checkpoints: the `quantization_config` that docs/formats.md defines."""

from typing import Any

from sprat.checkpoints.schemes.base import CheckpointScheme, Decoded, SavedLayer
from sprat.formats.activations import activation_number
from sprat.formats.scheme import Scheme
from sprat.formats.weight import QuantizedWeight

METHOD, FORMAT_VERSION, CONFIG_KEY = "sprat", 3, "quantization_config"
_REQUIRED_OPTIONS = ("format", "group_size", "zero_point")


def is_manifest(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.get("quant_method") == METHOD


def is_request(entry: Any) -> bool:
    """The options to quantize a float model with, where a manifest would be."""
    return is_manifest(entry) and entry.keys().isdisjoint({"format_version", "schemes"})


def manifest_of(layers: dict[str, dict[str, Any]], version: int) -> dict[str, Any]:
    """From each layer's options. Layers that were quantized alike share one entry."""
    alike: dict[tuple[tuple[str, Any], ...], list[str]] = {}
    for name, options in layers.items():
        alike.setdefault(tuple(options.items()), []).append(name)
    schemes = [{**dict(options), "layers": names} for options, names in alike.items()]
    return {"quant_method": METHOD, "format_version": version, "schemes": schemes}


def scheme(manifest: dict[str, Any]) -> CheckpointScheme:
    if (version := manifest.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"its format version {version!r} is not yet known here; upgrade sprat")
    layers: dict[str, tuple[dict[str, Any], str | None]] = {}
    try:
        for entry in manifest["schemes"]:
            options = {key: entry[key] for key in {*entry, *_REQUIRED_OPTIONS} - {"layers"}}
            activation_number(activation := options.pop("activation", None))
            options = Scheme.of(**options).options()
            layers |= dict.fromkeys(map(str, entry["layers"]), (options, activation))
    except (LookupError, TypeError) as error:
        raise ValueError(f"the schemes in config.json are malformed: {error!r}") from None

    def take_weight(layer: SavedLayer) -> Decoded:
        options, activation = layers[layer.names[0]]
        weight = QuantizedWeight.from_tensors(layer.tensors, layer.shape, **options)
        layer.tensors.clear()
        return Decoded(weight, activation)

    return CheckpointScheme(lambda name, parts: name in layers, take_weight, layers)
