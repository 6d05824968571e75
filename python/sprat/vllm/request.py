"""Which layers of a float checkpoint are quantized as they load, and to what."""

from typing import Any

import torch
from torch import nn

from sprat.formats.weight import QuantizedWeight
from sprat.integrations.config import SpratConfig
from sprat.nn import choice
from sprat.nn.replaceable import weight_names
from sprat.vllm import compat


class Request:
    def __init__(self, options: Any, model: nn.Module, merged: dict[str, list[str]]) -> None:
        """`merged` has the checkpoint's names for the parts of each merged layer."""
        try:
            self.recipe = SpratConfig(**options)._recipe()
        except TypeError as error:
            raise ValueError(f"the options for sprat are {options!r}: {error}") from None
        self._merged, self._names = merged, {module: name for name, module in model.named_modules()}
        known = ["lm_head", *(n for module in self._names for n in self._names_of(module, None))]
        self.recipe.check_names(known, known)
        kept = [module for module, name in self._names.items() if choice.is_head(name)]
        kept += choice.sensitive_layers(model)
        self._in_float = {layer for module in kept for layer in module.modules()}

    def takes(self, layer: nn.Module, shard_id: Any = None) -> bool:
        names, recipe = self._names_of(layer, shard_id), self.recipe
        is_wanted = layer not in self._in_float or recipe.takes_heads or recipe.asks_for(names)
        return is_wanted and recipe.has_format(names) and not recipe.skips(names)

    def quantize(
        self, layer: nn.Module, weight: torch.Tensor, shard_id: Any = None
    ) -> QuantizedWeight:
        """For experts, `shard_id` names one of their two weights."""
        return self.recipe.quantize(self._names_of(layer, shard_id), weight)

    def _names_of(self, layer: nn.Module, shard_id: Any) -> list[str]:
        name = self._names.get(layer, "lm_head")
        if isinstance(layer, compat.RoutedExperts):
            parts = [shard_id] if shard_id else ["gate_up_proj", "down_proj"]
            return [its for part in parts for its in weight_names([layer.layer_name], part)]
        parent, dot, last = name.rpartition(".")
        parts = self._merged.get(last, [])
        index = {"q": 0, "k": 1, "v": 2}.get(shard_id, shard_id)
        if isinstance(index, int) and index < len(parts):
            parts = [parts[index]]
        return [name, *(parent + dot + part for part in parts)]
