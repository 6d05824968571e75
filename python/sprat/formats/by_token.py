"""Quantizing and sparsifying activations, with a scale for each token."""

import torch

from sprat.formats import sparsity
from sprat.formats.checks import SMALLEST_SCALE
from sprat.formats.elements import TOKEN_DTYPES, Element
from sprat.formats.spec import CHANNEL_SCALES, CODES, POSITIONS, WeightSpec
from sprat.formats.weight import QuantizedWeight


def quantize_activations(
    x: torch.Tensor, element: Element, fixed_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and their [..., 1] fp32 scales. Every back end gives these very bits."""
    values, scales = scaled_tokens(x, element.largest, fixed_scale)
    values = values.clamp(-element.largest - element.is_integral, element.largest)
    values = values.round() if element.is_integral else values
    return values.to(TOKEN_DTYPES[element]).contiguous(), scales


def scaled_tokens(
    x: torch.Tensor, top: float, fixed_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Unless it is fixed, a token's scale takes its largest magnitude to `top`."""
    x = x.float()
    largest = x.abs().amax(-1, keepdim=True)
    # By a tensor: on a GPU, torch would multiply by a number's reciprocal.
    scales = (largest / torch.full_like(largest, top)).clamp(min=SMALLEST_SCALE)
    scales, finite = scales if fixed_scale is None else fixed_scale, largest.isfinite()
    return (x * scales.reciprocal()).where(finite, 0), scales.where(finite, torch.nan).contiguous()


def sparsify_activations(
    x: torch.Tensor, spec: WeightSpec, by_magnitude: bool, relu2: bool
) -> QuantizedWeight:
    """[M, K] activations as an `fp8-2:4` weight of M channels."""
    finite = x.isfinite().all(1, keepdim=True)
    x = x.float().relu().square() if relu2 else x.float()
    quads = sparsity.quads_of(x)
    kept = sparsity.top_two(quads.abs() if by_magnitude else quads)
    values, scales = quantize_activations(
        sparsity.gather_kept(x, kept).where(finite, torch.nan), spec.scheme.element
    )
    codes = values.view(torch.uint8).view(spec.parts()[CODES].shape)
    return QuantizedWeight(
        spec, {CODES: codes, CHANNEL_SCALES: scales, POSITIONS: sparsity.pack_positions(kept)}
    )
