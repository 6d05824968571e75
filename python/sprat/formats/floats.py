"""Float weights: of eight bits or fewer with a scale for each channel, or of 16 with none."""

from typing import Self

import torch

from sprat.formats import narrow
from sprat.formats.elements import FLOAT_DTYPES
from sprat.formats.grid import Grid, divide
from sprat.formats.spec import CHANNEL_SCALES, WeightSpec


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
