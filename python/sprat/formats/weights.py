"""From a float weight to its portable form and back, in any format."""

import torch

from sprat.formats import floats, integer
from sprat.formats.bits import pack_bits
from sprat.formats.stored import CHANNEL_SCALES, CODES, StoredWeight, WeightSpec

# Rows are rounded a slab at a time, so that the fp32 temporaries stay small.
_SLAB_WEIGHTS = 1 << 22


def quantize_weight(weight: torch.Tensor, spec: WeightSpec) -> StoredWeight:
    """Rounds a finite [N, K] weight to the nearest codes, on its own device."""
    stored = StoredWeight.empty(spec, weight.device)
    if weight.is_meta:
        return stored
    element = spec.scheme.element
    round_rows = integer.round_rows if element.is_integral else floats.round_rows
    slab = max(1, _SLAB_WEIGHTS // spec.in_features)
    for first in range(0, spec.out_features, slab):
        rows = slice(first, first + slab)
        parts = round_rows(weight[rows].detach().float(), spec)
        parts[CODES] = pack_bits(parts[CODES], element.bits)
        for name, tensor in stored.tensors.items():
            tensor[rows].flatten(1).copy_(parts[name])
    return stored


def unscaled_weight(stored: StoredWeight) -> torch.Tensor:
    """The [N, K] weight before its channel scales, in fp32, which holds it exactly."""
    element = stored.spec.scheme.element
    return integer.decode(stored) if element.is_integral else floats.decode(stored.codes(), element)


def dequantize_weight(stored: StoredWeight) -> torch.Tensor:
    weight = unscaled_weight(stored)
    return (
        weight.mul_(stored.tensors[CHANNEL_SCALES]) if CHANNEL_SCALES in stored.tensors else weight
    )
