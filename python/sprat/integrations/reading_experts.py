"""Fills transformers' module of experts from a checkpoint's quantized ones."""

from typing import Any, NamedTuple

import torch

from sprat.checkpoints.schemes import experts
from sprat.checkpoints.schemes.base import CheckpointScheme
from sprat.formats.experts import ExpertWeights
from sprat.formats.scheme import UnsupportedError
from sprat.nn.float_experts import FloatExperts


class ExpertsSource(NamedTuple):
    saved: experts.SavedExperts
    name: str  # In the model.
    floats: FloatExperts

    @property
    def keys(self) -> list[str]:
        return [f"{self.name}.{name}" for name in self.floats.names]

    def read(
        self, scheme: CheckpointScheme, like: torch.Tensor
    ) -> tuple[ExpertWeights | None, dict[str, torch.Tensor]]:
        """The weights, unless they must be dequantized, and the values for the float module."""
        floats, stacks = self.floats, self.floats.weights
        count, hidden, inner = stacks[1].shape
        shape = experts.ExpertsShape(
            count,
            hidden,
            inner,
            floats.gating.has_gate,
            floats.biases[0] is not None,
            floats.is_concatenated,
        )
        with torch.device("cpu"):
            found = [*self.saved.projections(scheme, shape, range(shape.experts))]
        its_rows: list[Any] = [floats.up_rows.argsort(), slice(None)]
        try:
            whole = experts.stacked(found)
            weights = ExpertWeights(whole.up, whole.down).to(like.device)
            values = [like.new_empty(()).expand(stack.shape) for stack in stacks]
        except UnsupportedError as error:
            self.saved.caveats.add(f"some experts are dequantized, because {error}")
            weights, values = None, experts.dequantized(found, like.dtype)
            values = [v[:, rows].to(like) for v, rows in zip(values, its_rows, strict=True)]
        results = dict(zip(self.keys, map(floats.oriented, values), strict=True))
        for key, bias, rows in zip(self.keys, experts.biases_of(found), its_rows, strict=True):
            if bias is not None:
                results[f"{key}_bias"] = bias[:, rows].to(like)
        return weights, results
