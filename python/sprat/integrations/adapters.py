"""Plugs sprat into PEFT, on import. Models without sprat's layers behave as before."""

import functools
import warnings
from typing import Any

import torch
from peft.tuners import lora, tuners_utils
from torch import nn

from sprat.formats.merging import moved_toward
from sprat.formats.weight import QuantizedWeight
from sprat.nn.float_layers import is_transposed
from sprat.nn.linear import Linear

_dispatch, _find_all_linear = (
    lora.model.dispatch_default,
    tuners_utils._maybe_include_all_linear_layers,
)


class QuantizedLora(lora.Linear):  # type: ignore[misc]
    base_layer: Any
    _before_merging: QuantizedWeight | None = None

    @property
    def fan_in_fan_out(self) -> bool:
        """A quantized weight is [out, in], even if it was a Conv1D's, until it is dequantized."""
        return is_transposed(self.get_base_layer())

    @fan_in_fan_out.setter
    def fan_in_fan_out(self, _: bool) -> None:
        pass

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """PEFT merges into a float copy, which is then quantized."""
        layer, earlier = self.base_layer, len(self.merged_adapters)
        if not isinstance(layer, Linear):
            return super().merge(safe_merge, adapter_names)  # type: ignore[no-any-return]
        floats: Any = nn.Linear(layer.in_features, layer.out_features, device="meta")
        floats.weight, floats.bias = nn.Parameter(layer.dequantize(torch.float32)), layer.bias
        self.base_layer = floats
        try:
            with torch.no_grad():
                super().merge(True, adapter_names)
        finally:
            self.base_layer = layer
        if len(self.merged_adapters) > earlier:
            old = layer.quantized_weight()
            layer._overwrite(moved_toward(old, floats.weight.detach()))
            self._before_merging = self._before_merging or old.to("cpu")

    def unmerge(self) -> None:
        """Gives the layer its very codes back."""
        if self._before_merging is None:
            return super().unmerge()  # type: ignore[no-any-return]
        self.base_layer._overwrite(self._before_merging)
        self._before_merging = None
        while self.merged_adapters:
            if self.lora_bias[name := self.merged_adapters.pop()]:
                self.base_layer.bias.data -= self.lora_B[name].bias * self.scaling[name]


@functools.wraps(_dispatch)
def dispatch(target: nn.Module, adapter_name: str, **options: Any) -> Any:
    if isinstance(target, Linear) and not options.get("parameter_name"):
        with warnings.catch_warnings():  # PEFT knows quantized layers by a list of their names.
            warnings.filterwarnings("ignore", "Unsupported layer type")
            return QuantizedLora(target, adapter_name, **options)
    return _dispatch(target, adapter_name, **options)


@functools.wraps(_find_all_linear)
def find_all_linear(config: Any, model: nn.Module) -> Any:
    targets = getattr(config, "target_modules", None)
    config = _find_all_linear(config, model)
    if isinstance(targets, str) and targets.lower() == "all-linear":
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
        config.target_modules |= {
            name
            for name, module in model.named_modules()
            if isinstance(module, Linear) and module is not head and not name.endswith("base_layer")
        }
    return config


# PEFT has no registry of layers that outlives one config.
lora.model.dispatch_default = dispatch
tuners_utils._maybe_include_all_linear_layers = find_all_linear
