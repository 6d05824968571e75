"""Integer weights in groups: weight = scale * (code - zero)."""

import torch
import torch.nn.functional as F

from sprat.formats.nibbles import pack_nibbles, unpack_nibbles
from sprat.formats.stored import CODES, SCALES, ZEROS, StoredWeight, WeightSpec

# Rows are rounded a slab at a time, so that the fp32 temporaries stay small.
_SLAB_WEIGHTS = 1 << 22
# The scales tried for a group, as multiples of the one that just spans it.
_STRETCHES = (1.0, 1.02, 0.98, 0.96, 0.94)


def quantize_weight(weight: torch.Tensor, spec: WeightSpec) -> StoredWeight:
    """Rounds a finite [N, K] weight to the nearest codes, on its own device."""
    stored = StoredWeight.empty(spec, weight.device)
    if weight.is_meta:
        return stored
    slab = max(1, _SLAB_WEIGHTS // spec.in_features)
    for first in range(0, spec.out_features, slab):
        rows = slice(first, first + slab)
        groups = _grouped(weight[rows].detach().float(), spec)
        scales, zeros = _best_grids(groups, spec)
        codes = _codes(_divide(groups, scales), zeros, spec)
        stored.tensors[CODES][rows] = pack_nibbles(_ungrouped(codes, spec).to(torch.uint8))
        stored.tensors[SCALES][rows] = scales.squeeze(-1)
        if spec.zero_point:
            stored.tensors[ZEROS][rows] = zeros.squeeze(-1)
    return stored


def dequantize_weight(stored: StoredWeight) -> torch.Tensor:
    """The [N, K] weight in fp32, which holds it exactly."""
    spec = stored.spec
    codes = _grouped(unpack_nibbles(stored.tensors[CODES], spec.in_features), spec).float()
    codes -= stored.tensors[ZEROS].unsqueeze(-1) if spec.zero_point else _midpoint(spec)
    codes *= stored.tensors[SCALES].unsqueeze(-1)
    return _ungrouped(codes, spec)


def _best_grids(groups: torch.Tensor, spec: WeightSpec) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's scale and zero point, of those tried, with the least error to the fourth power.

    The square would buy finer steps by clipping the largest weights, which matter most.
    """
    spanning, centre = _span(groups, spec)
    grids, errors = [], []
    for stretch in _STRETCHES:
        # Codes are chosen against the scale that will be kept, not the ideal one.
        scales = (spanning * stretch).to(spec.scale_dtype).float()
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
    if spec.zero_point:
        low = groups.amin(-1, keepdim=True).clamp(max=0)
        high = groups.amax(-1, keepdim=True).clamp(min=0)
        return (high - low) / _top_code(spec), (high + low) / 2
    # Code 0 is the largest weight. The scale takes the sign, so no code is wasted.
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    return extreme / -_midpoint(spec), torch.zeros_like(extreme)


def _zeros(centre_steps: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    if not spec.zero_point:
        return torch.full_like(centre_steps, _midpoint(spec))
    return (_top_code(spec) / 2 - centre_steps).round().clamp(0, _top_code(spec))


def _codes(steps: torch.Tensor, zeros: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    return steps.round().add_(zeros).clamp_(0, _top_code(spec))


def _divide(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return values / scales.masked_fill(scales == 0, 1)


def _top_code(spec: WeightSpec) -> int:
    return (1 << spec.bits) - 1


def _midpoint(spec: WeightSpec) -> int:
    return 1 << (spec.bits - 1)


def _grouped(rows: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    """Fills a short last group with zeros, which change neither kind of scale."""
    padding = spec.groups * spec.group_width - spec.in_features
    return F.pad(rows, (0, padding)).reshape(-1, spec.groups, spec.group_width)


def _ungrouped(groups: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    return groups.flatten(1)[:, : spec.in_features]
