"""A static cache behind the dynamic one that `generate` and its caller see."""

from typing import Any

import torch
from transformers import cache_utils

_SPARE_TOKENS = 256
_DYNAMIC_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def is_plain(cache: Any) -> bool:
    """Whether it holds only keys and values, for the same tokens in every layer."""
    if type(cache) is not cache_utils.DynamicCache or cache.offloading:
        return False
    if any(
        type(layer) not in _DYNAMIC_LAYERS or getattr(layer, "record_past", False)
        for layer in cache.layers
    ):
        return False
    lengths = {layer.get_seq_length() for layer in cache.layers}
    return len(lengths) == 1 and 0 not in lengths


class BackingCache:
    """It takes over the dynamic cache's memory, and leaves that with views of its own.

    It has room for only some more tokens, since attention reads all of it. A sliding layer gets a
    full one, whose mask hides what has slid out.
    """

    def __init__(self, dynamic: Any) -> None:
        self.dynamic, self.length = dynamic, dynamic.get_seq_length()
        spare = max(_SPARE_TOKENS, self.length // 4)
        self.capacity = -(-(self.length + spare) // 64) * 64
        self.static = cache_utils.Cache(layers=[self._static(layer) for layer in dynamic.layers])
        self._keys = [layer.keys for layer in dynamic.layers]

    def is_behind(self, cache: Any) -> bool:
        """Whether nothing else has changed the dynamic cache, as beam search does."""
        return cache is self.dynamic and all(
            layer.keys is keys for layer, keys in zip(cache.layers, self._keys, strict=True)
        )

    def advance(self) -> None:
        self.length += 1
        for dynamic, static in zip(self.dynamic.layers, self.static.layers, strict=True):
            self._show(dynamic, static)
        self._keys = [layer.keys for layer in self.dynamic.layers]

    def _static(self, dynamic: Any) -> Any:
        static = cache_utils.StaticLayer(self.capacity)
        static.lazy_initialization(dynamic.keys, dynamic.values)
        # New tensors, without the marks that would tie compiled code to one layer's addresses.
        static.cumulative_length = torch.full_like(static.cumulative_length, self.length)
        static.keys, static.values = static.keys.detach(), static.values.detach()
        held = slice(self.length - dynamic.keys.shape[2], self.length)
        static.keys[:, :, held], static.values[:, :, held] = dynamic.keys, dynamic.values
        self._show(dynamic, static)
        return static

    def _show(self, dynamic: Any, static: Any) -> None:
        first = 0
        if dynamic.is_sliding:
            dynamic.cumulative_length = self.length
            first = max(self.length - dynamic.sliding_window + 1, 0)
        dynamic.keys = static.keys.narrow(2, first, self.length - first)
        dynamic.values = static.values.narrow(2, first, self.length - first)
