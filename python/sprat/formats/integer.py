"""Integer weights in groups: weight = scale * (code - zero)."""

import torch
import torch.nn.functional as F

from sprat.formats.nibbles import pack_nibbles, unpack_nibbles
from sprat.formats.stored import CODES, SCALES, ZEROS, StoredWeight, WeightSpec

# Rows are rounded a slab at a time, so that the fp32 temporaries stay small.
_SLAB_WEIGHTS = 1 << 22


def quantize_weight(weight: torch.Tensor, spec: WeightSpec) -> StoredWeight:
    """Rounds a finite [N, K] weight to the nearest codes, on its own device."""
    stored = StoredWeight.empty(spec, weight.device)
    if weight.is_meta:
        return stored
    slab = max(1, _SLAB_WEIGHTS // spec.in_features)
    for first in range(0, spec.out_features, slab):
        rows = slice(first, first + slab)
        groups = _grouped(weight[rows].detach().float(), spec)
        scales, zeros = _fit_range(groups, spec) if spec.zero_point else _fit_extreme(groups, spec)
        codes = (_divide(groups, scales).round() + zeros).clamp(0, (1 << spec.bits) - 1)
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


def _fit_range(groups: torch.Tensor, spec: WeightSpec) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes span each group's range, widened to hold zero."""
    steps = (1 << spec.bits) - 1
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    scales = _as_stored(high / steps - low / steps, spec)
    return scales, _divide(-low, scales).round().clamp(0, steps)


def _fit_extreme(groups: torch.Tensor, spec: WeightSpec) -> tuple[torch.Tensor, torch.Tensor]:
    """Code 0 is each group's largest weight. The scale takes the sign, so no code is wasted."""
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    scales = _as_stored(extreme / -_midpoint(spec), spec)
    return scales, torch.full_like(scales, _midpoint(spec))


def _as_stored(scales: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    """Codes are chosen against the scale that will be kept, not the ideal one."""
    return scales.to(spec.scale_dtype).float()


def _divide(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return values / scales.masked_fill(scales == 0, 1)


def _midpoint(spec: WeightSpec) -> int:
    return 1 << (spec.bits - 1)


def _grouped(rows: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    """Fills a short last group with zeros, which change neither kind of scale."""
    padding = spec.groups * spec.group_width - spec.in_features
    return F.pad(rows, (0, padding)).reshape(-1, spec.groups, spec.group_width)


def _ungrouped(groups: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    return groups.flatten(1)[:, : spec.in_features]
