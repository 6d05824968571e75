"""Integer weights in groups: weight = scale * (code - zero)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from sprat.formats.stored import CHANNEL_SCALES, CODES, SCALES, ZEROS, StoredWeight, WeightSpec

# The scales tried for a group, as multiples of the one that just spans it.
_STRETCHES = (1.0, 1.02, 0.98, 0.96, 0.94)
# A two-level group's scale is a whole number of eighths of its channel's, up to 127.
_EIGHTHS, _MOST_EIGHTHS = 8, 127


def round_rows(rows: torch.Tensor, spec: WeightSpec) -> dict[str, torch.Tensor]:
    """The parts of some fp32 rows, with a code to a byte."""
    groups = _grouped(rows, spec)
    if spec.scheme.is_two_level:
        eighth = _span(groups, spec)[0].abs().amax(1, keepdim=True) / _MOST_EIGHTHS

        def count(scales: torch.Tensor) -> torch.Tensor:
            return _divide(scales, eighth).round().clamp(-_MOST_EIGHTHS, _MOST_EIGHTHS)

        scales, zeros = _best_grids(groups, spec, lambda scales: count(scales) * eighth)
        parts = {SCALES: count(scales), CHANNEL_SCALES: eighth * _EIGHTHS}
    else:
        dtype = spec.scale_dtype or torch.float32
        scales, zeros = _best_grids(groups, spec, lambda scales: scales.to(dtype).float())
        parts = {SCALES: scales, ZEROS: zeros} if spec.scale_dtype else {CHANNEL_SCALES: scales}
    codes = _ungrouped(_codes(_divide(groups, scales), zeros, spec), spec).to(torch.uint8)
    return {CODES: codes} | {name: part.squeeze(-1) for name, part in parts.items()}


def decode(stored: StoredWeight) -> torch.Tensor:
    """The [N, K] weight before any channel scale, in fp32."""
    spec, tensors = stored.spec, stored.tensors
    weights = _grouped(stored.codes(), spec).float()
    weights -= tensors[ZEROS].unsqueeze(-1) if spec.scheme.zero_point else _midpoint(spec)
    if spec.scale_dtype is not None:
        weights *= tensors[SCALES].unsqueeze(-1)
    if spec.scheme.is_two_level:
        weights.div_(_EIGHTHS).add_(0.5).floor_()
    return _ungrouped(weights, spec)


def _best_grids(
    groups: torch.Tensor, spec: WeightSpec, as_kept: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's scale and zero point, of those tried, with the least error to the fourth power.

    The square would buy finer steps by clipping the largest weights, which matter most.
    """
    spanning, centre = _span(groups, spec)
    grids, errors = [], []
    for stretch in _STRETCHES:
        # Codes are chosen against the scale that will be kept, not the ideal one.
        scales = as_kept(spanning * stretch)
        zeros = _zeros(_divide(centre, scales), spec)
        steps = _divide(groups, scales)
        misses = _codes(steps, zeros, spec).sub_(zeros).sub_(steps).mul_(_divide(scales, spanning))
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


def _codes(steps: torch.Tensor, zeros: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    return steps.round().add_(zeros).clamp_(0, _top_code(spec))


def _divide(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return values / scales.masked_fill(scales == 0, 1)


def _top_code(spec: WeightSpec) -> int:
    return (1 << spec.scheme.element.bits) - 1


def _midpoint(spec: WeightSpec) -> int:
    return 1 << (spec.scheme.element.bits - 1)


def _grouped(rows: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    """Fills a short last group with zeros, which change neither kind of scale."""
    padding = spec.groups * spec.group_width - spec.in_features
    return F.pad(rows, (0, padding)).reshape(-1, spec.groups, spec.group_width)


def _ungrouped(groups: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    return groups.flatten(1)[:, : spec.in_features]
