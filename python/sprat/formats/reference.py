"""The arithmetic that every back end is held to."""

import torch
import torch.nn.functional as F

from sprat.formats.integer import dequantize_weight
from sprat.formats.stored import StoredWeight


def reference_linear(
    x: torch.Tensor, weight: StoredWeight, bias: torch.Tensor | None
) -> torch.Tensor:
    """x W^T + bias with the exact weight, summed in fp32 and rounded once to x's type."""
    with torch.autocast(x.device.type, enabled=False):
        y = F.linear(x.float(), dequantize_weight(weight), None if bias is None else bias.float())
    return y.to(x.dtype)
