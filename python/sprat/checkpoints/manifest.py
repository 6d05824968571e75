"""sprat's own checkpoints: the `quantization_config` that docs/formats.md defines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sprat.checkpoints.folders import CONFIG_FILE
from sprat.checkpoints.reader import SavedLayer
from sprat.checkpoints.tensors import LayerTensors
from sprat.formats.activations import activation_number
from sprat.formats.elements import SCALE_DTYPES
from sprat.formats.scheme import Scheme
from sprat.formats.stored import INPUT_ORDER, SCALES, Part, StoredWeight, WeightSpec
from sprat.nn.linear import Linear

METHOD, FORMAT_VERSION = "sprat", 1
CONFIG_KEY = "quantization_config"
_REQUIRED_OPTIONS = ("format", "group_size", "zero_point")


def describe(model: nn.Module) -> dict[str, Any]:
    """Layers that were quantized alike share one entry."""
    schemes: dict[tuple[tuple[str, Any], ...], list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear):
            schemes.setdefault(tuple(module._options().items()), []).append(name)
    return {
        "quant_method": METHOD,
        "format_version": FORMAT_VERSION,
        "schemes": [{**dict(options), "layers": layers} for options, layers in schemes.items()],
    }


def record(model: Any) -> None:
    """Lets a transformers model's own `save_pretrained` write a sprat checkpoint."""
    if hasattr(model, "save_pretrained") and hasattr(model, "config_class"):
        setattr(model.config, CONFIG_KEY, describe(model))
        # Or it would save the tensors under older names than the manifest has.
        model._weight_conversions = []


class ManifestReader:
    def __init__(self, manifest: dict[str, Any]) -> None:
        if manifest.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {manifest.get('format_version')!r}, and this sprat reads "
                f"version {FORMAT_VERSION}; upgrade sprat"
            )
        self.layers: dict[str, tuple[Scheme, str | None]] = {}
        try:
            for entry in manifest["schemes"]:
                options = {key: entry[key] for key in {*entry, *_REQUIRED_OPTIONS} - {"layers"}}
                activation = options.pop("activation", None)
                activation_number(activation)
                self.layers |= dict.fromkeys(entry["layers"], (Scheme.of(**options), activation))
        except (KeyError, TypeError) as error:
            raise ValueError(f"the schemes in {CONFIG_FILE} are malformed: {error!r}") from None

    def parts(self, layer: LayerTensors) -> dict[str, Part]:
        """The tensors that a layer of the manifest must have, but for its bias."""
        parts = self._spec(layer).parts()
        if layer.has(INPUT_ORDER):
            parts[INPUT_ORDER] = Part((layer.in_features,), torch.int32)
        return parts

    def assemble(self, layer: LayerTensors, part: Callable[[str], torch.Tensor]) -> SavedLayer:
        tensors = {name: part(name) for name in self.parts(layer)}
        order = tensors.pop(INPUT_ORDER, None)
        _, activation = self.layers[layer.saved_name]
        return SavedLayer(StoredWeight(self._spec(layer), tensors), order, activation)

    def read(self, layer: LayerTensors) -> SavedLayer | None:
        if layer.saved_name not in self.layers:
            return None
        parts = self.parts(layer)
        return self.assemble(
            layer, lambda name: layer.read(name, [parts[name].dtype], parts[name].shape)
        )

    def _spec(self, layer: LayerTensors) -> WeightSpec:
        scheme, _ = self.layers[layer.saved_name]
        saved = layer.entry(SCALES).dtype if scheme.has_float_groups else None
        scales = next((dtype for dtype in SCALE_DTYPES if dtype == saved), torch.bfloat16)
        return WeightSpec.of(scheme, layer.out_features, layer.in_features, scales)
