"""A layer whose quantized weight is one matrix, which code may read as floats."""

from __future__ import annotations

import torch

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
        where = (self._packed, self._home, self._fields)
        return self._in_order(operators.routed_dequantize(*where, dtype or self._dtype))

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
        where = (self._packed, self._home, self._fields)
        return self._in_order(operators.routed_look_up(ids, *where, self._dtype))

    def _in_order(self, rows: torch.Tensor) -> torch.Tensor:
        order = self._input_order
        return rows if order is None else rows.index_select(-1, order.argsort())
