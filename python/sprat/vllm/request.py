"""Which layers of a float checkpoint are quantized as they load, and to what."""

from typing import Any

import torch
from torch import nn

from sprat.formats.weight import QuantizedWeight
from sprat.integrations.config import SpratConfig
from sprat.nn import choice


class Request:
    def __init__(self, options: Any, model: nn.Module, merged: dict[str, list[str]]) -> None:
        """`merged` has the checkpoint's names for the parts of each merged layer."""
        try:
            self._config = SpratConfig(**options)
        except TypeError as error:
            raise ValueError(f"the options for sprat are {options!r}: {error}") from None
        self._merged, self._skip = merged, self._config.skip
        self.table_scheme = self._config._table_scheme()
        self._names = {module: name for name, module in model.named_modules()}
        known = [n for module in self._names for n in self._names_of(module, None)]
        for pattern in self._skip or ():
            if not choice.matches([*known, "lm_head"], pattern):
                raise ValueError(f"skip names {pattern!r}, which is not in the model")
        self.takes_heads = self._skip == []
        kept = [module for module, name in self._names.items() if choice.is_head(name)]
        kept += choice.sensitive_layers(model)
        self._in_float = {m for module in kept for m in module.modules() if not self.takes_heads}

    def takes(self, layer: nn.Module, shard_id: Any = None) -> bool:
        return layer not in self._in_float and not self.skips(self._names_of(layer, shard_id))

    def skips(self, names: list[str]) -> bool:
        return any(choice.matches(names, pattern) for pattern in self._skip or ())

    def quantize(self, weight: torch.Tensor) -> QuantizedWeight:
        config = self._config
        options = config._options()
        return QuantizedWeight.from_float(weight, config.format, prune=config.prune, **options)

    def quantize_table(self, weight: torch.Tensor) -> QuantizedWeight:
        assert self.table_scheme
        return QuantizedWeight.from_float(weight, **self.table_scheme.options())

    def _names_of(self, layer: nn.Module, shard_id: Any) -> list[str]:
        name = self._names.get(layer, "lm_head")
        parent, dot, last = name.rpartition(".")
        parts = self._merged.get(last, [])
        index = {"q": 0, "k": 1, "v": 2}.get(shard_id, shard_id)
        if isinstance(index, int) and index < len(parts):
            parts = [parts[index]]
        return [name, *(parent + dot + part for part in parts)]
