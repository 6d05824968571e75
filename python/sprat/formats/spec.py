"""The tensors that make a weight's portable form, as docs/formats.md defines it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sprat.formats.elements import FLOAT_DTYPES, FLOAT_ELEMENTS, SCALE_DTYPES, Element
from sprat.formats.scheme import Scheme
from sprat.formats.table import FORMATS

# The keys in a state dict. The codes take the name `weight` so that a loader that knows nothing of
# sprat stops at their shape, where it would only warn of an unknown name.
CODES, SCALES, ZEROS = "weight", "weight_scale", "weight_zero_point"
CHANNEL_SCALES, POSITIONS = "weight_channel_scale", "weight_positions"
INPUT_ORDER = "weight_input_order"
KEYS = (CODES, SCALES, ZEROS, CHANNEL_SCALES, POSITIONS, INPUT_ORDER)
ELEMENT = "weight_element"  # In state dicts alone. A checkpoint names its formats elsewhere.

# Any fewer products of int8s have a sum that fits 32 bits.
_INTEGER_INPUTS_LIMIT = 1 << 17


class Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class WeightSpec:
    """Everything about a quantized weight but its numbers."""

    scheme: Scheme
    out_features: int
    in_features: int
    scale_dtype: torch.dtype | None  # Of the groups, if they have scales.

    @staticmethod
    def of(
        scheme: Scheme, n: int, k: int, float_scales: torch.dtype = torch.bfloat16
    ) -> WeightSpec:
        if n < 1 or k < 1:
            raise ValueError(f"the weight is empty: {n} x {k}")
        if scheme.input_element.is_integral and k >= _INTEGER_INPUTS_LIMIT:
            raise ValueError(
                f"{scheme.format} sums in 32 bits, so it takes fewer than 2^17 inputs; got {k}"
            )
        if scheme.block_scale:
            return WeightSpec(scheme, n, k, torch.uint8)
        if not scheme.has_float_groups:
            return WeightSpec(scheme, n, k, torch.int8 if scheme.is_two_level else None)
        if float_scales not in SCALE_DTYPES:
            raise ValueError(f"{SCALES} must be float16 or bfloat16; got {float_scales}")
        return WeightSpec(scheme, n, k, float_scales)

    @staticmethod
    def for_float(weight: torch.Tensor, format: str, options: dict[str, Any]) -> WeightSpec:
        """What a float [N, K] weight would be quantized to, by a user's options."""
        if weight.dtype not in FLOAT_ELEMENTS:
            raise TypeError(f"the weight must be float16, bfloat16 or float32, not {weight.dtype}")
        # bf16 has the range for any fp32 weight, and for its scales.
        half = weight.dtype if weight.dtype in SCALE_DTYPES else torch.bfloat16
        scheme = Scheme.of(format, **options, preferred=FLOAT_ELEMENTS[half])
        return WeightSpec.of(scheme, weight.shape[-2], weight.shape[-1], half)

    @property
    def group_width(self) -> int:
        return self.scheme.group_size or self.in_features

    @property
    def groups(self) -> int:
        return -(-self.in_features // self.group_width)

    @property
    def row_codes(self) -> int:
        return 2 * -(-self.in_features // 4) if self.scheme.is_sparse else self.in_features

    @property
    def size_in_bytes(self) -> int:
        return sum(math.prod(part.shape) * part.dtype.itemsize for part in self.parts().values())

    def parts(self) -> dict[str, Part]:
        """In the order of SpratStored in kernels/abi/sprat.h."""
        n, row_bytes = self.out_features, -(-self.row_codes * self.scheme.element.bits // 8)
        # Never the float weight's own shape, or that loader would take the codes for its values.
        shape = (n, row_bytes, 1) if row_bytes == self.in_features else (n, row_bytes)
        parts = {CODES: Part(shape, torch.uint8)}
        if self.scale_dtype is not None:
            parts[SCALES] = Part((n, self.groups), self.scale_dtype)
        if self.scheme.zero_point:
            parts[ZEROS] = Part((n, self.groups), torch.uint8)
        if self.scheme.has_channel_scales:
            parts[CHANNEL_SCALES] = Part((n, 1), torch.float32)
        if self.scheme.is_sparse:
            parts[POSITIONS] = Part((n, -(-self.in_features // 8)), torch.uint8)
        return parts

    def empty_parts(self, device: torch.device) -> dict[str, torch.Tensor]:
        parts = self.parts().items()
        return {name: torch.empty(p.shape, dtype=p.dtype, device=device) for name, p in parts}

    def fields(self) -> tuple[int, ...]:
        """The fields of SpratWeight in kernels/abi/sprat.h, which is how operators take a spec."""
        scheme = self.scheme
        kind = (scheme.element, scheme.input_element, scheme.is_sparse)
        scale_element = scheme.block_scale or _SCALE_ELEMENTS[self.scale_dtype]
        grouping = (scale_element, scheme.group_size or 0, scheme.zero_point, scheme.has_mx_inputs)
        return tuple(map(int, (self.out_features, self.in_features, *kind, *grouping)))

    @staticmethod
    def from_fields(fields: Sequence[int]) -> WeightSpec:
        n, k, element, input_element, sparse, scale_element, group_size, zero_point, mx_inputs = (
            fields
        )
        (name,) = (
            row.name
            for row in FORMATS.values()
            if element in row.elements
            and input_element in row.input_elements
            and (sparse, mx_inputs) == (row.sparse, row.mx_inputs)
            and row.block_scale
            == (Element.NONE if scale_element in _SCALE_ELEMENTS.values() else scale_element)
        )
        scheme = Scheme(
            name, Element(element), Element(input_element), group_size or None, bool(zero_point)
        )
        return WeightSpec.of(scheme, n, k, FLOAT_DTYPES.get(Element(scale_element), torch.bfloat16))


_SCALE_ELEMENTS = {None: Element.NONE, torch.int8: Element.INT8} | FLOAT_ELEMENTS
