"""Quantizes a float checkpoint while `from_pretrained` reads it, and lets each weight go."""

from typing import Any

import torch

from sprat.formats.spec import WeightSpec
from sprat.formats.weight import QuantizedWeight
from sprat.nn import choice, swap
from sprat.nn.float_layers import float_weight, is_transposed


class Quantizing:
    def __init__(self, model: Any, request: Any) -> None:
        self._model, self._request, self._errors = model, request, list[Exception]()
        self._layers = {
            n: model.get_submodule(n) for n in choice.layers_to_replace(model, request.skip)
        }
        ties = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.bytes_a_weight: dict[str, float] = {}  # Of each that is quantized as it arrives.
        self.done: dict[str, Any] = {}
        for name, layer in self._layers.items():
            with swap.naming(name):
                spec = WeightSpec.for_float(float_weight(layer), request.format, request._options())
            if f"{name}.weight" not in ties:
                self.bytes_a_weight[f"{name}.weight"] = spec.size_in_bytes / layer.weight.numel()
        choice.warn_of_float_experts(model)

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, torch.Tensor]:
        """As one of transformers' conversion operations."""
        results = {key: t[0] if isinstance(t, list) else t for key, t in tensors.items()}
        for key in results.keys() & self.bytes_a_weight.keys():
            try:
                self._quantize(key.removesuffix(".weight"), results[key])
            except ValueError as error:  # transformers would raise its own, without the cause.
                self._errors.append(error)
            results[key] = results[key].new_empty(()).expand(results[key].shape)
        return results

    def settle(self, missing: set[str]) -> None:
        """A layer that the checkpoint lacked, such as a new head, stays in float to be trained."""
        if self._errors:
            raise self._errors[0]
        for name, layer in self._layers.items():
            if name not in self.done and f"{name}.weight" not in missing:
                self._quantize(name, layer.weight)
        swap.untie(self._model, {self._layers[name] for name in self.done})

    def _quantize(self, name: str, saved: torch.Tensor) -> None:
        weight, request = saved.t() if is_transposed(self._layers[name]) else saved, self._request
        with swap.naming(name):
            options = request._options() | {"prune": request.prune}
            self.done[name] = QuantizedWeight.from_float(weight, request.format, **options), None
