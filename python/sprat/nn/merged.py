"""Layers that take one input, held as one weight and run in one launch.

Each stays where it is in the model, and reads and saves as it did alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sprat.formats.gating import alternating_rows
from sprat.formats.spec import WeightSpec
from sprat.formats.weight import QuantizedWeight
from sprat.nn.linear import Linear
from sprat.runtime.packing import pack, unpack
from sprat.runtime.selection import direct_routes


class Merger:
    """With `alternates`, two layers' outputs take turns, as a kernel's gate needs."""

    def __init__(self, layers: Sequence[Any], alternates: bool) -> None:
        self.layers, self.alternates = list(layers), alternates
        # While their parent runs: the last input, and the outputs that are yet to be asked for.
        self.waiting: tuple[torch.Tensor | None, list[Any]] | None = None

    def merge(self, into: torch.Tensor | None = None) -> bool:
        """Whether they are alike enough. `into` is the memory that they shared before."""
        first = self.layers[0]
        if len({(layer.bias is None, layer._home) for layer in self.layers}) > 1:
            return False
        try:
            whole = QuantizedWeight.cat([layer.quantized_weight() for layer in self.layers])
        except ValueError:
            return False
        if direct_routes(whole.spec, whole.device, first._home) != first._routes:
            return False
        if self.alternates:
            whole = whole.select_outputs(alternating_rows(whole.shape[0]).to(whole.device))
        packed = pack(whole, first._home)
        if into is not None and (into.shape, into.device) == (packed.shape, packed.device):
            with torch.inference_mode(into.is_inference()):
                packed = into.copy_(packed)
        ends = itertools.accumulate(layer.out_features for layer in self.layers)
        for place, (layer, end) in enumerate(zip(self.layers, ends, strict=True)):
            layer.__class__, layer._merger, layer._place = MergedLinear, self, place
            layer._rows = (place, None, 2) if self.alternates else (end - layer.out_features, end)
            layer._buffers["_packed"], layer._fields = packed, whole.spec.fields()
        return True

    def split(self) -> None:
        for layer, weight in [(layer, layer.quantized_weight()) for layer in self.layers]:
            layer.__class__ = Linear
            del layer._merger, layer._place, layer._rows
            layer._hold(weight)

    def bias(self) -> torch.Tensor | None:
        """Made anew for each call, since they may be trained or replaced."""
        biases = [layer._parameters["bias"] for layer in self.layers]
        if all(bias is None for bias in biases):
            return None
        like = next(bias for bias in biases if bias is not None)
        biases = [
            like.new_zeros(layer.out_features) if bias is None else bias
            for layer, bias in zip(self.layers, biases, strict=True)
        ]
        return torch.stack(biases, 1).flatten() if self.alternates else torch.cat(biases)

    def sharing_outputs(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs their parent. Outside it, an input could change between two layers' calls."""
        self.waiting = (None, [])
        try:
            return forward(*args, **kwargs)
        finally:
            self.waiting = None


class MergedLinear(Linear):
    """Its `_packed` and `_fields` are those of the whole. A move or a copy is a plain layer."""

    _merger: Merger
    _place: int
    _rows: tuple[Any, ...]

    def _get_name(self) -> str:
        return "Linear"

    def _multiply(
        self, x: torch.Tensor, bias: torch.Tensor | None, activation: int, *quantized: Any
    ) -> torch.Tensor:
        merger, rows = self._merger, slice(*self._rows)
        if bias is not self._parameters["bias"]:  # A detached one, for a call with no gradient.
            whole = merger.bias()
            return super()._multiply(x, whole.detach(), 0, *quantized)[..., rows].contiguous()  # type: ignore[union-attr]
        waiting = merger.waiting
        if waiting is None or waiting[0] is not x or waiting[1][self._place] is None:
            y = super()._multiply(x, merger.bias(), 0, *quantized)
            waiting = (x, [y] * len(merger.layers))
            if merger.waiting is not None:
                merger.waiting = waiting
        shared: torch.Tensor = waiting[1][self._place]
        waiting[1][self._place] = None
        return shared[..., rows].contiguous()

    def _unpacked(self) -> QuantizedWeight:
        whole = unpack(self._packed, WeightSpec.from_fields(self._fields), self._home)
        return whole.select_outputs(
            torch.arange(whole.shape[0], device=whole.device)[slice(*self._rows)]
        )

    def _floats(self, read: Callable[..., torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        return (
            super()
            ._floats(read, dtype)[slice(*self._rows)]
            .clone(memory_format=torch.contiguous_format)
        )

    def _hold(self, weight: QuantizedWeight) -> None:
        self._merger.split()
        self._hold(weight)

    def _overwrite(self, weight: QuantizedWeight) -> None:
        merger, packed = self._merger, self._packed
        merger.split()
        self._overwrite(weight)
        merger.merge(into=packed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self.__getstate__()
        for name in ("_merger", "_place", "_rows"):
            del state[name]
        return object.__new__, (Linear,), state
