"""The values that a weight's rows can take, once their scales are chosen."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch

from sprat.formats.stored import CHANNEL_SCALES, WeightSpec


@dataclass(frozen=True)
class Grid(ABC):
    """Weights and codes are [N, groups, inputs], and `scales` fp32 [N, groups or 1, 1]."""

    spec: WeightSpec
    scales: dict[str, torch.Tensor]

    @classmethod
    @abstractmethod
    def fit(cls, groups: torch.Tensor, spec: WeightSpec) -> Self: ...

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


def divide(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return values / scales.masked_fill(scales == 0, 1)
