"""Narrow floats in small blocks that each have a one-byte scale: OCP MX, and NVFP4."""

import math
from typing import Self

import torch

from sprat.formats import narrow
from sprat.formats.elements import Element
from sprat.formats.grid import Grid, divide
from sprat.formats.spec import CHANNEL_SCALES, SCALES, WeightSpec


class MxGrid(Grid):
    @classmethod
    def fit(cls, groups: torch.Tensor, spec: WeightSpec, largest: torch.Tensor) -> Self:
        """OCP's floor rule: a block's largest value gets the top exponent, and may saturate."""
        exponents = groups.abs().amax(-1, keepdim=True).view(torch.int32) >> 23 & 255
        top = math.floor(math.log2(spec.scheme.element.largest))
        return cls(spec, {SCALES: (exponents - top).clamp(min=0).where(exponents < 255, 255)})

    def encode(self, groups: torch.Tensor) -> torch.Tensor:
        scales = self.scales[SCALES]
        scaled = (groups * narrow.decode_e8m0(254 - scales)).where(scales < 255, 0)
        return narrow.encode(scaled, self.spec.scheme.element)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        values = narrow.decode(codes, self.spec.scheme.element)
        return values * narrow.decode_e8m0(self.scales[SCALES])


class NvGrid(Grid):
    @classmethod
    def fit(cls, groups: torch.Tensor, spec: WeightSpec, largest: torch.Tensor) -> Self:
        """Every channel gets the one scale of the whole weight, whose largest value it spans."""
        top = spec.scheme.element.largest
        overall = (largest / (top * Element.E4M3.largest)).expand(len(groups), 1, 1)
        wanted = divide(groups.abs().amax(-1, keepdim=True) / top, overall)
        return cls(spec, {SCALES: narrow.encode(wanted, Element.E4M3), CHANNEL_SCALES: overall})

    def encode(self, groups: torch.Tensor) -> torch.Tensor:
        steps = self._block_scales() * self.scales[CHANNEL_SCALES]
        return narrow.encode(divide(groups, steps), self.spec.scheme.element)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return narrow.decode(codes, self.spec.scheme.element) * self._block_scales()

    def _block_scales(self) -> torch.Tensor:
        return narrow.decode(self.scales[SCALES], Element.E4M3)
