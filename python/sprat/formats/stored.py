"""The portable form of a weight, as docs/formats.md defines it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from sprat.formats.elements import FLOAT_DTYPES, FLOAT_ELEMENTS, SCALE_DTYPES, Element
from sprat.formats.table import FORMATS, format_named

# The keys in a state dict. The codes take the name `weight` so that a loader that knows nothing of
# sprat stops at their shape, where it would only warn of an unknown name.
CODES, SCALES, ZEROS = "weight", "weight_scale", "weight_zero_point"

# Far above any real weight. It lets kernels move a power of two between scales and sums.
SCALE_LIMIT = 2.0**26


class Part(NamedTuple):
    shape: tuple[int, int]
    dtype: torch.dtype


@dataclass(frozen=True)
class WeightSpec:
    """Everything about a quantized weight but its numbers."""

    format: str
    out_features: int
    in_features: int
    group_size: int | None
    zero_point: bool
    scale_dtype: torch.dtype

    def __post_init__(self) -> None:
        sizes = format_named(self.format).group_sizes
        if self.group_size not in sizes or isinstance(self.group_size, float):
            raise ValueError(
                f"group_size of {self.format} must be one of {sizes}, where None is one scale a "
                f"channel; got {self.group_size!r}"
            )
        if not isinstance(self.zero_point, bool):
            raise TypeError(f"zero_point must be True or False; got {self.zero_point!r}")
        if self.out_features < 1 or self.in_features < 1:
            raise ValueError(f"the weight is empty: {self.out_features} x {self.in_features}")
        if self.scale_dtype not in SCALE_DTYPES:
            raise ValueError(f"{SCALES} must be float16 or bfloat16; got {self.scale_dtype}")

    @property
    def bits(self) -> int:
        return FORMATS[self.format].bits

    @property
    def group_width(self) -> int:
        return self.group_size or self.in_features

    @property
    def groups(self) -> int:
        return -(-self.in_features // self.group_width)

    def parts(self) -> dict[str, Part]:
        row_bytes = -(-self.in_features * self.bits // 8)
        parts = {
            CODES: Part((self.out_features, row_bytes), torch.uint8),
            SCALES: Part((self.out_features, self.groups), self.scale_dtype),
        }
        if self.zero_point:
            parts[ZEROS] = Part((self.out_features, self.groups), torch.uint8)
        return parts

    def fields(self) -> tuple[int, ...]:
        """The fields of SpratWeight in kernels/abi/sprat.h, which is how operators take a spec."""
        row = FORMATS[self.format]
        elements = (row.element, row.input_element, row.sparse, FLOAT_ELEMENTS[self.scale_dtype])
        grouping = (self.group_size or 0, self.zero_point)
        return tuple(map(int, (self.out_features, self.in_features, *elements, *grouping)))

    @staticmethod
    def from_fields(fields: Sequence[int]) -> WeightSpec:
        n, k, *kind, scale_element, group_size, zero_point = fields
        (name,) = (
            f.name for f in FORMATS.values() if [f.element, f.input_element, f.sparse] == kind
        )
        scale_dtype = FLOAT_DTYPES[Element(scale_element)]
        return WeightSpec(name, n, k, group_size or None, bool(zero_point), scale_dtype)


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
        spec = replace(self.spec, scale_dtype=self.tensors[SCALES].dtype)
        return StoredWeight(spec, self.tensors)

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
        check_magnitudes(self.tensors[SCALES], SCALES)
        if self.spec.zero_point and int(self.tensors[ZEROS].max()) >= 1 << self.spec.bits:
            raise ValueError(f"{ZEROS} holds values that do not fit in {self.spec.bits} bits")


def check_magnitudes(values: torch.Tensor, name: str) -> None:
    """A weight that passes has scales that pass, since they are smaller than it."""
    largest = float(torch.stack(values.detach().aminmax()).abs().max())
    if not math.isfinite(largest):
        raise ValueError(f"{name} holds NaN or infinity")
    if largest >= SCALE_LIMIT:
        raise ValueError(f"{name} holds {largest:.3g}, and the limit is 2^26")
