"""The values that a weight's rows can take, once their scales are chosen."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F

from sprat.formats.spec import CHANNEL_SCALES, WeightSpec


@dataclass(frozen=True)
class Grid(ABC):
    """Weights and codes are [N, groups, inputs], and `scales` [N, groups or 1, 1]."""

    spec: WeightSpec
    scales: dict[str, torch.Tensor]

    @classmethod
    @abstractmethod
    def fit(cls, groups: torch.Tensor, spec: WeightSpec, largest: torch.Tensor) -> Self:
        """For some rows of a weight. `largest` is the greatest magnitude in the whole of it."""

    @abstractmethod
    def encode(self, groups: torch.Tensor) -> torch.Tensor:
        """The nearest codes."""

    @abstractmethod
    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """Before any channel scale, in fp32."""

    def values(self, codes: torch.Tensor) -> torch.Tensor:
        return self.decode(codes) * self.scales.get(CHANNEL_SCALES, 1)

    def of_group(self, group: int) -> Self:
        parts = self.scales.items()
        return replace(
            self, scales={name: t[:, min(group, t.shape[1] - 1), None] for name, t in parts}
        )


def grouped(rows: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    """Fills a short last group with zeros, which change no kind of scale."""
    padded = F.pad(rows, (0, -spec.in_features % spec.group_width))
    return torch.unflatten(padded, -1, (spec.groups, spec.group_width))


def ungrouped(groups: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    return groups.flatten(-2)[..., : spec.in_features]


def divide(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return values / scales.masked_fill(scales == 0, 1)
