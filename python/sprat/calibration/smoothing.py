"""Moves range from a layer's inputs to its weights, a channel at a time: SmoothQuant and AWQ.

Both scale a channel by a power of its inputs' energy, over a power of its weights'.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from sprat.calibration.hessians import Hessian
from sprat.calibration.solver import unexplained_energies
from sprat.formats.reference import reference_linear
from sprat.formats.rotation import rotated
from sprat.formats.spec import WeightSpec
from sprat.formats.weight import quantize_weight

# The two powers. Where inputs are rounded, each pair is tried on a sample.
_POWERS = ((0, 0), (0.075, 0), (0.15, 0), (0.25, 0), (0.175, 0.175), (0.25, 0.25), (0.35, 0.15))
_WEIGHT_ONLY_POWERS = (0.2, 0.2)
_WIDEST = 32.0  # Either way, so that fp16 has room.
_SAMPLED_ROWS = 128


class Consumer(NamedTuple):
    weight: torch.Tensor
    spec: WeightSpec
    rotation: torch.Tensor | None


def best_scales(
    consumers: Sequence[Consumer], samples: Hessian, sources: torch.Tensor
) -> torch.Tensor:
    """To divide the inputs by. Those with one source get one scale."""
    norms = [torch.linalg.vector_norm(c.weight, dim=0, dtype=torch.float32) for c in consumers]
    weights = _pooled(torch.stack(norms).square().sum(0), sources)
    if not any(c.spec.scheme.variants[0].activation.element for c in consumers):
        inputs = _pooled(unexplained_energies(samples), sources)
        return _scales(inputs, weights, *_WEIGHT_ONLY_POWERS)
    inputs, x = _pooled(samples.matrix.diagonal(), sources), torch.cat(samples.rows)
    candidates = [_scales(inputs, weights, *powers) for powers in _POWERS]
    return min(candidates, key=lambda scales: sum(_error(c, x, scales) for c in consumers))


def _scales(
    inputs: torch.Tensor, weights: torch.Tensor, of_inputs: float, of_weights: float
) -> torch.Tensor:
    logs = of_inputs * inputs.log() - of_weights * weights.log()
    return (logs - logs.median()).exp().clamp(1 / _WIDEST, _WIDEST)


def _pooled(energies: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    sources = sources.to(energies.device)
    sums = energies.new_zeros(int(sources.max()) + 1).index_add_(0, sources, energies)[sources]
    return sums.clamp(min=1e-8 * float(sums.median()) + 1e-30)


def _error(consumer: Consumer, x: torch.Tensor, scales: torch.Tensor) -> float:
    """Each token counts alike, or the few that are huge would decide."""
    rows = consumer.weight[:: -(-len(consumer.weight) // _SAMPLED_ROWS)].float()
    spec = replace(consumer.spec, out_features=len(rows))
    quantized = quantize_weight(rotated(rows * scales, consumer.rotation), spec)
    exact = x @ rows.T
    errors = reference_linear(rotated(x / scales, consumer.rotation), quantized, None) - exact
    return float((errors.square().sum(1) / exact.square().sum(1).clamp(min=1e-30)).sum())
