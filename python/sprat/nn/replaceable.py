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

    def names_of(self, part: str, layer_names: Sequence[str]) -> list[str]:
        """What a user may call one of its weights."""
        return weight_names(layer_names, part) if self.experts else list(layer_names)

    def all_names(self, layer_names: Sequence[str]) -> list[str]:
        return [name for part in self.names for name in self.names_of(part, layer_names)]

    def oriented(self, saved: torch.Tensor) -> torch.Tensor:
        if self.experts:
            return self.experts.oriented(saved)
        return saved.t() if is_transposed(self.module) else saved

    def joined(self, weights: Sequence[QuantizedWeight]) -> QuantizedWeight | ExpertWeights:
        """From each of `weights()`, quantized."""
        if not self.experts:
            return weights[0]
        return ExpertWeights(weights[0].select_outputs(self.experts.up_rows), weights[1])


def weight_names(layer_names: Sequence[str], part: str) -> list[str]:
    """For experts, whose first weight answers to the names of both its halves."""
    parts = [part, "gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
    return [f"{layer}.{name}" for layer in layer_names for name in parts]
