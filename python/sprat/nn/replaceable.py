"""One view of the two kinds of float layer that are quantized: linear ones, and experts."""

from collections.abc import Sequence
from typing import Any

import torch

from sprat.formats.experts import ExpertWeights
from sprat.formats.weight import QuantizedWeight
from sprat.nn.float_experts import FloatExperts
from sprat.nn.float_layers import is_transposed


class Replaceable:
    def __init__(self, module: Any) -> None:
        self.module, self.experts = module, FloatExperts.of(module)
        self.names = self.experts.names if self.experts else ("weight",)

    def weights(self) -> dict[str, torch.Tensor]:
        """By their parameters' names, as [N, K] or [E, N, K]."""
        return {name: self.oriented(getattr(self.module, name)) for name in self.names}

    def oriented(self, saved: torch.Tensor) -> torch.Tensor:
        if self.experts:
            return self.experts.oriented(saved)
        return saved.t() if is_transposed(self.module) else saved

    def joined(self, weights: Sequence[QuantizedWeight]) -> QuantizedWeight | ExpertWeights:
        """From each of `weights()`, quantized."""
        if not self.experts:
            return weights[0]
        return ExpertWeights(weights[0].select_outputs(self.experts.up_rows), weights[1])
