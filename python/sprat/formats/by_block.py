"""Quantizing activations with a scale for each block. Every back end gives these very bits."""

from dataclasses import replace

import torch

from sprat.formats import narrow
from sprat.formats.blocks import MxGrid
from sprat.formats.by_token import quantize_activations, scaled_tokens
from sprat.formats.elements import Element
from sprat.formats.grid import divide, grouped, ungrouped
from sprat.formats.spec import WeightSpec


def quantize_to_mx(x: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    """The fp32 values that an MX layer multiplies by. A block that is not finite is all NaN."""
    element = spec.scheme.variants[0].activation.element
    spec = replace(spec, scheme=replace(spec.scheme, element=element))
    blocks = grouped(x.float(), spec)
    grid = MxGrid.fit(blocks, spec, blocks.new_empty(()))
    return ungrouped(grid.decode(grid.encode(blocks)), spec)


def quantize_to_nvfp4(
    x: torch.Tensor, spec: WeightSpec, fixed_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each code times its block's scale, and the tokens' [..., 1] scales."""
    top = Element.E2M1.largest
    values, token_scales = scaled_tokens(x, top * Element.E4M3.largest, fixed_scale)
    blocks = grouped(values, spec)
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = _nearest(largest / torch.full_like(largest, top), Element.E4M3)
    return ungrouped(_nearest(divide(blocks, scales), Element.E2M1) * scales, spec), token_scales


def quantize_to_fp8_blocks(x: torch.Tensor, spec: WeightSpec) -> tuple[torch.Tensor, torch.Tensor]:
    """The [..., blocks, 128] values, and their [..., blocks, 1] scales."""
    return quantize_activations(grouped(x, spec), Element.E4M3)


def _nearest(values: torch.Tensor, element: Element) -> torch.Tensor:
    return narrow.decode(narrow.encode(values, element), element)
