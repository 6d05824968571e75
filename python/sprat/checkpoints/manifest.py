"""The `quantization_config` entry of config.json, as docs/formats.md defines it."""

from typing import Any

from torch import nn

from sprat.nn.linear import Linear

FORMAT_VERSION = 1
CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
WEIGHTS_FILE = "model.safetensors"
CONFIG_KEY = "quantization_config"


def describe(model: nn.Module) -> dict[str, Any]:
    """Layers that were quantized alike share one entry."""
    schemes: dict[tuple[str, int | None, bool], list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear):
            spec = module._spec
            schemes.setdefault((spec.format, spec.group_size, spec.zero_point), []).append(name)
    return {
        "quant_method": "sprat",
        "format_version": FORMAT_VERSION,
        "schemes": [
            {"format": format, "group_size": group_size, "zero_point": zero_point, "layers": layers}
            for (format, group_size, zero_point), layers in schemes.items()
        ],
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
            name: {key: scheme[key] for key in ("format", "group_size", "zero_point")}
            for scheme in manifest["schemes"]
            for name in scheme["layers"]
        }
    except (KeyError, TypeError) as error:
        raise ValueError(f"the schemes in {CONFIG_FILE} are malformed: {error!r}") from None
