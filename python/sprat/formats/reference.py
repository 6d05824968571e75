"""The arithmetic that every back end is held to."""

import torch
import torch.nn.functional as F

from sprat.formats.activations import ACTIVATIONS
from sprat.formats.blocks import quantize_to_mx
from sprat.formats.by_token import quantize_activations
from sprat.formats.codes import unscaled_values
from sprat.formats.spec import CHANNEL_SCALES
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
    quantized_to = weight.spec.scheme.input_element
    if quantized_to and token_scales is None:
        x, token_scales = quantize_activations(x, quantized_to)
    if weight.spec.scheme.has_mx_inputs:
        x = quantize_to_mx(x, weight.spec)
    with torch.autocast(x.device.type, enabled=False):
        multiply = _integer_sums if quantized_to.is_integral else F.linear
        y = multiply(x.float(), unscaled_values(weight.spec, weight.tensors))
    if token_scales is not None:
        y *= token_scales
    if CHANNEL_SCALES in weight.tensors:
        y *= weight.tensors[CHANNEL_SCALES].flatten()
    return ACTIVATIONS[activation](y if bias is None else y + bias.float())


def _integer_sums(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    total = x.new_zeros((*x.shape[:-1], len(weight)), dtype=torch.int32)
    for inputs, weights in zip(
        x.split(_EXACT_TERMS, -1), weight.split(_EXACT_TERMS, -1), strict=True
    ):
        total += F.linear(inputs, weights).int()
    return total.float()
