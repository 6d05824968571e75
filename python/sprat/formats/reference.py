"""The arithmetic that every back end is held to."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from sprat.formats.activations import ACTIVATIONS
from sprat.formats.by_block import quantize_to_fp8_blocks, quantize_to_mx, quantize_to_nvfp4
from sprat.formats.by_token import quantize_activations
from sprat.formats.codes import unscaled_values
from sprat.formats.elements import TOKEN_DTYPES, Element
from sprat.formats.experts import ExpertWeights
from sprat.formats.grid import grouped
from sprat.formats.rotation import rotated_in_order
from sprat.formats.spec import (
    CHANNEL_SCALES,
    CODES,
    INPUT_ORDER,
    INPUT_ROTATION,
    INPUT_SCALE,
    SCALES,
)
from sprat.formats.weight import QuantizedWeight

# fp32 adds this many products of int8s exactly.
_EXACT_TERMS = 1024


def reference_linear(
    x: torch.Tensor,
    weight: QuantizedWeight,
    bias: torch.Tensor | None,
    activation: str | None = None,
    token_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """The layer's output in fp32. With `token_scales`, x has been quantized already."""
    spec, fixed_scale = weight.spec, weight.tensors.get(INPUT_SCALE)
    quantized_to, block_scale = spec.scheme.input_element, spec.scheme.input_block_scale
    if quantized_to and token_scales is None:
        x, token_scales = quantize_activations(x, quantized_to, fixed_scale)
    elif block_scale == Element.E8M0:
        x = quantize_to_mx(x, spec)
    elif block_scale == Element.E4M3:
        x, token_scales = quantize_to_nvfp4(x, spec, fixed_scale)
    with torch.autocast(x.device.type, enabled=False):
        if block_scale == Element.FP32:
            y = _block_sums(x, weight)
        else:
            multiply = _integer_sums if quantized_to.is_integral else F.linear
            y = multiply(x.float(), unscaled_values(spec, weight.tensors))
    if token_scales is not None:
        y *= token_scales
    if CHANNEL_SCALES in weight.tensors:
        y *= weight.tensors[CHANNEL_SCALES].flatten()
    return ACTIVATIONS[activation](y if bias is None else y + bias.float())


def reference_experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: ExpertWeights,
    gating: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """In fp32, from [T, H] and [T, top_k]. Each GEMM's result is rounded to x's type."""
    terms = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.float32)
    ups, downs = experts.up.unbind(), experts.down.unbind()
    for expert, slots in slots_of_experts(ids, len(ups)):
        y = x[slots[0]]
        for weight, bias, finish in (
            (ups[expert], experts.up_bias, gating),
            (downs[expert], experts.down_bias, ACTIVATIONS[None]),
        ):
            y = y[:, weight.tensors[INPUT_ORDER]] if INPUT_ORDER in weight.tensors else y
            y = rotated_in_order(y, weight.tensors.get(INPUT_ROTATION))
            y = finish(reference_linear(y, weight, None if bias is None else bias[expert]))
            y = y.to(x.dtype)
        terms[slots] = y.float() * weights[slots][:, None].float()
    return functools.reduce(torch.add, terms.unbind(1))


def slots_of_experts(
    ids: torch.Tensor, experts: int
) -> Iterator[tuple[int, tuple[torch.Tensor, ...]]]:
    """Each expert that has any, with their indices in `ids`. This waits for the device."""
    for expert in ids.unique().tolist():
        if 0 <= expert < experts:
            yield expert, torch.where(ids == expert)


def _block_sums(x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
    """For FP8 in blocks. Each block's sum is scaled, as a kernel's is."""
    spec, (values, scales) = weight.spec, quantize_to_fp8_blocks(x, weight.spec)
    codes = grouped(weight.tensors[CODES].flatten(1), spec).view(TOKEN_DTYPES[spec.scheme.element])
    total = x.new_zeros((*x.shape[:-1], spec.out_features), dtype=torch.float32)
    for block, weight_scales in enumerate(weight.tensors[SCALES].T):
        sums = F.linear(values[..., block, :].float(), codes[:, block].float())
        total += sums * (scales[..., block, :] * weight_scales)
    return total


def _integer_sums(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    total = x.new_zeros((*x.shape[:-1], len(weight)), dtype=torch.int32)
    for inputs, weights in zip(
        x.split(_EXACT_TERMS, -1), weight.split(_EXACT_TERMS, -1), strict=True
    ):
        total += F.linear(inputs, weights).int()
    return total.float()
