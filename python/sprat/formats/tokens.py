"""Rounding activations, with a scale for each token."""

import torch

from sprat.formats.elements import TOKEN_DTYPES, Element


def round_tokens(x: torch.Tensor, element: Element) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and their [..., 1] fp32 scales. Every back end gives these very bits."""
    x = x.float()
    largest = x.abs().amax(-1, keepdim=True)
    # By a tensor: on a GPU, torch would multiply by a number's reciprocal.
    scales = (largest / torch.full_like(largest, element.largest)).clamp(min=2.0**-126)
    finite = largest.isfinite()
    values = (x * scales.reciprocal()).where(finite, 0)
    values = values.round() if element.is_integral else values
    return values.to(TOKEN_DTYPES[element]).contiguous(), scales.where(
        finite, torch.nan
    ).contiguous()
