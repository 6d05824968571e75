"""The `quantization_config` entry of config.json, as docs/formats.md defines it."""

from typing import Any

from torch import nn

from sprat.nn.linear import Linear

FORMAT_VERSION = 1
CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
WEIGHTS_FILE = "model.safetensors"
CONFIG_KEY = "quantization_config"
_REQUIRED_OPTIONS = ("format", "group_size", "zero_point")


def describe(model: nn.Module) -> dict[str, Any]:
    """Layers that were quantized alike share one entry."""
    schemes: dict[tuple[tuple[str, Any], ...], list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear):
            schemes.setdefault(tuple(module._options().items()), []).append(name)
    return {
        "quant_method": "sprat",
        "format_version": FORMAT_VERSION,
        "schemes": [{**dict(options), "layers": layers} for options, layers in schemes.items()],
    }


def schemes_by_layer(manifest: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(manifest, dict):
        raise ValueError(f"{CONFIG_FILE} has no {CONFIG_KEY}, so this is not a quantized model")
    if manifest.get("quant_method") != "sprat":
        raise ValueError(f"sprat cannot read quant_method {manifest.get('quant_method')!r}")
    if manifest.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {manifest.get('format_version')!r}, and this sprat reads "
            f"version {FORMAT_VERSION}; upgrade sprat"
        )
    try:
        return {
            name: {key: scheme[key] for key in {*scheme, *_REQUIRED_OPTIONS} - {"layers"}}
            for scheme in manifest["schemes"]
            for name in scheme["layers"]
        }
    except (KeyError, TypeError) as error:
        raise ValueError(f"the schemes in {CONFIG_FILE} are malformed: {error!r}") from None
