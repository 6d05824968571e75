"""Float weights: of eight bits or fewer with fp32 scales, or of 16 with none."""

from typing import Self

import torch
import torch.nn.functional as F

from sprat.formats import narrow, value_tables
from sprat.formats.elements import FLOAT_DTYPES
from sprat.formats.grid import Grid, divide
from sprat.formats.spec import CHANNEL_SCALES, SCALES, WeightSpec


class NarrowFloatGrid(Grid):
    @classmethod
    def fit(cls, groups: torch.Tensor, spec: WeightSpec, largest: torch.Tensor) -> Self:
        """The largest weight of each row gets the largest code."""
        return cls(
            spec,
            {CHANNEL_SCALES: groups.abs().amax(-1, keepdim=True) / spec.scheme.element.largest},
        )

    def encode(self, groups: torch.Tensor) -> torch.Tensor:
        return narrow.encode(divide(groups, self.scales[CHANNEL_SCALES]), self.spec.scheme.element)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return narrow.decode(codes, self.spec.scheme.element)


class FloatGroupsGrid(Grid):
    @classmethod
    def fit(cls, groups: torch.Tensor, spec: WeightSpec, largest: torch.Tensor) -> Self:
        """The largest weight of each block gets the largest code. The rows must start a block."""
        rows, sizes = spec.scheme.group_rows, groups.abs().amax(-1)
        blocks = F.pad(sizes, (0, 0, 0, -len(sizes) % rows)).unflatten(0, (-1, rows)).amax(1)
        sizes = blocks.repeat_interleave(rows, 0)[: len(sizes), :, None]
        return cls(spec, {SCALES: sizes / spec.scheme.element.largest})

    def encode(self, groups: torch.Tensor) -> torch.Tensor:
        element = self.spec.scheme.element
        encode = value_tables.encode if element.has_value_table else narrow.encode
        return encode(divide(groups, self.scales[SCALES]), element)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        element = self.spec.scheme.element
        decode = value_tables.decode if element.has_value_table else narrow.decode
        return decode(codes, element) * self.scales[SCALES]


class HalfGrid(Grid):
    @classmethod
    def fit(cls, groups: torch.Tensor, spec: WeightSpec, largest: torch.Tensor) -> Self:
        return cls(spec, {})

    def encode(self, groups: torch.Tensor) -> torch.Tensor:
        dtype = FLOAT_DTYPES[self.spec.scheme.element]
        largest = torch.finfo(dtype).max
        return groups.clamp(-largest, largest).to(dtype).view(torch.int16)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.view(FLOAT_DTYPES[self.spec.scheme.element]).float()
