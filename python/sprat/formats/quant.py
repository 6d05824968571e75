"""How one operand is quantized. These mirror SpratScale and SpratQuant in kernels/abi/sprat.h."""

from typing import NamedTuple

from sprat.formats.elements import Element


class Scale(NamedTuple):
    """One for every `group_rows` x `group_k` values. Each row holds a copy of its own."""

    element: Element = Element.NONE
    group_rows: int = 1
    group_k: int = 0  # 0 is a whole row.


class Quant(NamedTuple):
    element: Element  # NONE for activations that stay as they come.
    zero_point: bool
    sparse: bool
    group_scale: Scale
    row_scale: Scale  # Of a weight's channel, or of a token.

    def integers(self) -> tuple[int, ...]:
        return self.element, self.zero_point, self.sparse, *self.group_scale, *self.row_scale
