"""Calibrates each expert on the tokens that were routed to it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from sprat.calibration.hessians import Hessian
from sprat.calibration.solver import calibrated_weight
from sprat.formats.experts import ExpertWeights
from sprat.formats.spec import WeightSpec
from sprat.formats.weight import QuantizedWeight, quantize_weight
from sprat.nn.float_experts import FloatExperts


def calibrated_experts(
    floats: FloatExperts,
    calls: list[tuple[torch.Tensor, ...]],
    specs: Sequence[WeightSpec],
    rotations: Sequence[torch.Tensor | None],
) -> ExpertWeights:
    """From the layer's inputs, since all of its experts' Hessians might not fit at once."""
    routings, rows, bias = [*map(floats.routing, calls)], floats.up_rows, floats.biases[0]
    ups, downs = [], []
    for expert, (up, down) in enumerate(zip(*floats.weights, strict=True)):
        x = torch.cat([tokens[(ids == expert).any(-1)] for tokens, ids in routings]).float()
        before = F.linear(x, up.float(), None if bias is None else bias[expert].float())
        ups.append(_calibrated(up[rows], x, specs[0], rotations[0]))
        downs.append(_calibrated(down, floats.gating(before[:, rows]), specs[1], rotations[1]))
    return ExpertWeights(QuantizedWeight.stack(ups), QuantizedWeight.stack(downs))


def _calibrated(
    weight: torch.Tensor, x: torch.Tensor, spec: WeightSpec, rotation: torch.Tensor | None
) -> QuantizedWeight:
    """With no tokens, the solver too would round to nearest and prune by magnitude."""
    if len(x) == 0:
        return quantize_weight(weight, spec, rotation)
    return calibrated_weight(weight, Hessian(x.T @ x, len(x)), spec, rotation)
