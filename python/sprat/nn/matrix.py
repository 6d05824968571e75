"""A layer whose quantized weight is one matrix, which code may read as floats."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from sprat.formats.rotation import times_blocks
from sprat.formats.weight import QuantizedWeight
from sprat.nn.packed import PackedLayer
from sprat.nn.weight_view import WeightView, refuse_write
from sprat.runtime import operators


class MatrixLayer(PackedLayer):
    def __init__(
        self, weight: QuantizedWeight, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> None:
        if not isinstance(weight, QuantizedWeight) or weight.experts:
            raise TypeError(f"expected a QuantizedWeight of shape [N, K], got {weight!r:.80}")
        super().__init__(weight, bias, dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The [N, K] weight, by default in the layer's dtype."""
        return self._floats(operators.routed_dequantize, dtype or self._dtype)

    @property
    def weight(self) -> torch.Tensor:
        """A read-only view of `dequantize()`. Its shape, dtype and device are free to read."""
        if torch.compiler.is_compiling():
            return self.dequantize()
        shape = (self.out_features, self.in_features)
        return WeightView(self.dequantize, shape, self._dtype, self._packed.device)

    @weight.setter
    def weight(self, value: torch.Tensor) -> None:
        """PEFT gives a layer its own weight when it unwraps it."""
        if getattr(value, "values_of", None) != self.dequantize:
            refuse_write()

    def _look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """`dequantize()[ids]`, without the rest of it."""
        return self._floats(functools.partial(operators.routed_look_up, ids), self._dtype)

    def _floats(self, read: Callable[..., torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        """With what is done to the layer's inputs undone."""
        order, rotation = self._input_order, self._buffers["_rotation"]
        where = (self._packed, self._home, self._fields)
        if rotation is None:
            rows = read(*where, dtype)
        else:
            rows = times_blocks(read(*where, torch.float32), rotation.T).to(dtype)
        return rows if order is None else rows.index_select(-1, order.argsort())
