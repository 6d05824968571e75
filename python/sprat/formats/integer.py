"""Integer weights in groups: weight = scale * (code - zero)."""

from collections.abc import Callable
from typing import Self

import torch

from sprat.formats.grid import Grid, divide
from sprat.formats.spec import CHANNEL_SCALES, SCALES, ZEROS, WeightSpec

# The scales tried for a group, as multiples of the one that just spans it.
_STRETCHES = (1.0, 1.02, 0.98, 0.96, 0.94)
_STRETCHES_UNDER_4_BITS = (
    1.0,
    0.95,
    0.9,
    0.85,
    0.8,
    0.75,
    0.7,
)  # So few steps repay more clipping.
# A two-level group's scale is a whole number of eighths of its channel's, up to 127.
_EIGHTHS, _MOST_EIGHTHS = 8, 127


class IntegerGrid(Grid):
    @classmethod
    def fit(cls, groups: torch.Tensor, spec: WeightSpec, largest: torch.Tensor) -> Self:
        if not spec.scheme.is_two_level:
            dtype = spec.scale_dtype or torch.float32
            scales, zeros = _best_grids(groups, spec, lambda scales: scales.to(dtype).float())
            parts = {SCALES if spec.scale_dtype else CHANNEL_SCALES: scales}
            return cls(spec, parts | {ZEROS: zeros} if spec.scheme.zero_point else parts)
        eighth = _span(groups, spec)[0].abs().amax(1, keepdim=True) / _MOST_EIGHTHS

        def count(scales: torch.Tensor) -> torch.Tensor:
            return divide(scales, eighth).round().clamp(-_MOST_EIGHTHS, _MOST_EIGHTHS)

        scales, _ = _best_grids(groups, spec, lambda scales: count(scales) * eighth)
        return cls(spec, {SCALES: count(scales), CHANNEL_SCALES: eighth * _EIGHTHS})

    def encode(self, groups: torch.Tensor) -> torch.Tensor:
        steps = self.scales[SCALES if SCALES in self.scales else CHANNEL_SCALES]
        if self.spec.scheme.is_two_level:
            steps = steps * (self.scales[CHANNEL_SCALES] / _EIGHTHS)
        counts = divide(groups, steps)
        if self.spec.scale_dtype == torch.float16:  # The nearest level may lie past its range.
            most = (torch.finfo(torch.float16).max / steps.abs()).floor()
            counts = counts.clamp(-most, most)
        return _codes(counts, self._zeros(), self.spec).to(torch.uint8)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        weights = codes.float().sub_(self._zeros())
        if SCALES in self.scales:
            weights *= self.scales[SCALES]
        return (
            weights.div_(_EIGHTHS).add_(0.5).floor_() if self.spec.scheme.is_two_level else weights
        )

    def _zeros(self) -> torch.Tensor | int:
        return self.scales.get(ZEROS, _midpoint(self.spec))


def _best_grids(
    groups: torch.Tensor, spec: WeightSpec, as_kept: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's scale and zero point, of those tried, with the least error to the fourth power.

    The square would buy finer steps by clipping the largest weights, which matter most.
    """
    spanning, centre = _span(groups, spec)
    grids, errors = [], []
    for stretch in _STRETCHES if spec.scheme.element.bits >= 4 else _STRETCHES_UNDER_4_BITS:
        # Codes are chosen against the scale that will be kept, not the ideal one.
        scales = as_kept(spanning * stretch)
        zeros = _zeros(divide(centre, scales), spec)
        steps = divide(groups, scales)
        misses = _codes(steps, zeros, spec).sub_(zeros).sub_(steps).mul_(divide(scales, spanning))
        errors.append(
            misses.square_().square_().sum(-1, keepdim=True).where(scales != 0, torch.inf)
        )
        grids.append(torch.stack([scales, zeros]))
    best = torch.stack(errors).argmin(0)
    scales, zeros = torch.stack(grids).take_along_dim(best[None, None], 0)[0]
    return scales, zeros


def _span(groups: torch.Tensor, spec: WeightSpec) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale whose codes just span each group, and the middle of that span."""
    if spec.scheme.zero_point:
        low = groups.amin(-1, keepdim=True).clamp(max=0)
        high = groups.amax(-1, keepdim=True).clamp(min=0)
        return (high - low) / _top_code(spec), (high + low) / 2
    # Code 0 is the largest weight. The scale takes the sign, so no code is wasted.
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    return extreme / -_midpoint(spec), torch.zeros_like(extreme)


def _zeros(centre_steps: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    if not spec.scheme.zero_point:
        return torch.full_like(centre_steps, _midpoint(spec))
    return (_top_code(spec) / 2 - centre_steps).round().clamp(0, _top_code(spec))


def _codes(steps: torch.Tensor, zeros: torch.Tensor | int, spec: WeightSpec) -> torch.Tensor:
    return steps.round().add_(zeros).clamp_(0, _top_code(spec))


def _top_code(spec: WeightSpec) -> int:
    return (1 << spec.scheme.element.bits) - 1


def _midpoint(spec: WeightSpec) -> int:
    return 1 << (spec.scheme.element.bits - 1)
