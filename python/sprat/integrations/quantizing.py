"""Quantizes a float checkpoint while `from_pretrained` reads it, and lets each weight go."""

from typing import Any

import torch

from sprat.formats.weight import QuantizedWeight
from sprat.nn import choice, swap
from sprat.nn.recipe import Recipe
from sprat.nn.replaceable import Replaceable
from sprat.nn.tables import Tables


class Quantizing:
    def __init__(self, model: Any, recipe: Recipe) -> None:
        self._model, self._recipe, self._errors = model, recipe, list[Exception]()
        self._names = choice.layers_to_replace(model, recipe, _tied_to_tables(model, recipe))
        self._layers = {name: Replaceable(model.get_submodule(name)) for name in self._names}
        ties = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.bytes_a_weight: dict[str, float] = {}  # Of each that is quantized as it arrives.
        self._weights: dict[str, QuantizedWeight] = {}
        self.done: dict[str, Any] = {}
        for name, layer in self._layers.items():
            for part, weight in layer.weights().items():
                with swap.naming(name):
                    spec = recipe.spec_of(layer.names_of(part, self._names[name]), weight)
                if (key := f"{name}.{part}") not in ties:
                    self.bytes_a_weight[key] = spec.size_in_bytes / weight.shape[-2:].numel()
        choice.warn_of_float_experts(model)

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, torch.Tensor]:
        """As one of transformers' conversion operations."""
        results = {key: t[0] if isinstance(t, list) else t for key, t in tensors.items()}
        for key in results.keys() & self.bytes_a_weight.keys():
            try:
                self._quantize(key, results[key])
            except ValueError as error:  # transformers would raise its own, without the cause.
                self._errors.append(error)
            results[key] = results[key].new_empty(()).expand(results[key].shape)
        return results

    def settle(self, missing: set[str]) -> None:
        """A layer that the checkpoint lacked, such as a new head, stays in float to be trained."""
        if self._errors:
            raise self._errors[0]
        for name, layer in self._layers.items():
            keys = [f"{name}.{part}" for part in layer.weights()]
            if missing.isdisjoint(keys):
                for key in set(keys) - self._weights.keys():
                    self._quantize(key, self._model.get_parameter(key))
                self.done[name] = layer.joined([*map(self._weights.pop, keys)]), None
        swap.untie(self._model, {self._layers[name].module for name in self.done})

    def finish(self) -> None:
        """Once the model is whole, and its ties are made."""
        Tables(self._model, self._recipe).quantize()

    def _quantize(self, key: str, saved: torch.Tensor) -> None:
        name, _, part = key.rpartition(".")
        layer = self._layers[name]
        with swap.naming(name):
            names = layer.names_of(part, self._names[name])
            self._weights[key] = self._recipe.quantize(names, layer.oriented(saved))


def _tied_to_tables(model: Any, recipe: Recipe) -> set[str]:
    """transformers has not tied them yet."""
    tables = Tables(model, recipe).names
    ties = model.all_tied_weights_keys.items()
    return tables | {
        a.removesuffix(".weight") for a, b in ties if b.removesuffix(".weight") in tables
    }
