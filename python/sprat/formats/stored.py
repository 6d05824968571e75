"""The portable form of a weight, as docs/formats.md defines it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sprat.formats.bits import unpack_bits
from sprat.formats.elements import (
    FLOAT_DTYPES,
    FLOAT_ELEMENTS,
    FP8,
    SCALE_DTYPES,
    TOKEN_DTYPES,
    Element,
)
from sprat.formats.narrow import decode_e8m0
from sprat.formats.scheme import Scheme
from sprat.formats.sparsity import check_positions
from sprat.formats.table import FORMATS

# The keys in a state dict. The codes take the name `weight` so that a loader that knows nothing of
# sprat stops at their shape, where it would only warn of an unknown name.
CODES, SCALES, ZEROS = "weight", "weight_scale", "weight_zero_point"
CHANNEL_SCALES, POSITIONS = "weight_channel_scale", "weight_positions"
INPUT_ORDER = "weight_input_order"

# Far above any real weight. It lets kernels move a power of two between scales and sums.
SCALE_LIMIT = 2.0**26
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


@dataclass(frozen=True)
class StoredWeight:
    spec: WeightSpec
    tensors: dict[str, torch.Tensor]

    @staticmethod
    def empty(spec: WeightSpec, device: torch.device) -> StoredWeight:
        parts = spec.parts().items()
        return StoredWeight(
            spec, {name: torch.empty(p.shape, dtype=p.dtype, device=device) for name, p in parts}
        )

    @property
    def device(self) -> torch.device:
        return self.tensors[CODES].device

    def to(self, device: torch.device) -> StoredWeight:
        return StoredWeight(self.spec, {name: t.to(device) for name, t in self.tensors.items()})

    def with_own_scale_dtype(self) -> StoredWeight:
        """Scales from outside keep their type: casting them would change the weight."""
        spec = self.spec
        if not spec.scheme.has_float_groups:
            return self
        own = WeightSpec.of(
            spec.scheme, spec.out_features, spec.in_features, self.tensors[SCALES].dtype
        )
        return StoredWeight(own, self.tensors)

    def validate(self) -> None:
        """Refuses tensors from outside that no quantizer could have written."""
        for name, part in self.spec.parts().items():
            tensor = self.tensors[name]
            if (tensor.shape, tensor.dtype) != part:
                raise ValueError(
                    f"{name} must be {part.dtype} of shape {list(part.shape)}, but is "
                    f"{tensor.dtype} of shape {list(tensor.shape)}"
                )
        if self.device.type == "meta":
            return
        scheme, tensors = self.spec.scheme, self.tensors
        bits = scheme.element.bits
        if bits == 16:
            codes = unpack_bits(tensors[CODES].flatten(1), bits, self.spec.row_codes)
            check_magnitudes(codes.view(FLOAT_DTYPES[scheme.element]), CODES)
        if scheme.has_float_groups:
            check_magnitudes(tensors[SCALES], SCALES)
        if scheme.has_channel_scales:
            check_magnitudes(tensors[CHANNEL_SCALES], CHANNEL_SCALES)
        if scheme.block_scale == Element.E8M0:
            check_magnitudes(decode_e8m0(tensors[SCALES].max()), SCALES)
        if scheme.block_scale == Element.E4M3 and int(tensors[SCALES].max()) >= 0x7F:
            raise ValueError(f"{SCALES} holds an E4M3 scale that is negative or NaN")
        if scheme.is_sparse:
            check_positions(tensors[POSITIONS], POSITIONS)
        if scheme.zero_point and int(tensors[ZEROS].max()) >= 1 << bits:
            raise ValueError(f"{ZEROS} holds values that do not fit in {bits} bits")
        if scheme.is_two_level and int(tensors[SCALES].min()) == -128:
            raise ValueError(f"{SCALES} holds -128, which would take a weight out of int8")
        if scheme.element in FP8:
            top = (tensors[CODES] & 0x7F).max().view(TOKEN_DTYPES[scheme.element])
            check_magnitudes(top.float(), CODES)


def check_input_order(order: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    """Column k of the stored weight multiplies input `order[k]`."""
    k = spec.in_features
    if not spec.scheme.has_float_groups:
        raise ValueError(f"{INPUT_ORDER} was given, but {spec.scheme.format} has none")
    if (order.shape, order.dtype) != ((k,), torch.int32) or not (
        order.is_meta or torch.equal(order.sort().values.cpu(), torch.arange(k).int())
    ):
        raise ValueError(f"{INPUT_ORDER} must be int32, and hold each of 0 to {k - 1} once")
    return order


def largest_size(values: torch.Tensor) -> torch.Tensor:
    """In fp32, and without a temporary as large as `values`."""
    return torch.stack(values.detach().aminmax()).abs().max().float()


def check_magnitudes(values: torch.Tensor, name: str) -> None:
    """A weight that passes has scales that pass, since they are smaller than it."""
    largest = float(largest_size(values))
    if not math.isfinite(largest):
        raise ValueError(f"{name} holds NaN or infinity")
    if largest >= SCALE_LIMIT:
        raise ValueError(f"{name} holds {largest:.3g}, and the limit is 2^26")
