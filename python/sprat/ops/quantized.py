"""Activations that are rounded once, for any number of layers."""

from typing import NamedTuple

import torch

from sprat.formats.elements import TOKEN_DTYPES, element_named
from sprat.formats.spec import INPUT_ROTATION
from sprat.nn.linear import Linear
from sprat.ops.checks import check_activations, check_tensor
from sprat.runtime import operators
from sprat.runtime.backends import forcing

_ELEMENTS = {element.label: (int(element), dtype) for element, dtype in TOKEN_DTYPES.items()}


class QuantizedActivations(NamedTuple):
    """`values * scales`: [..., K] finite values of `element`, and [..., 1] fp32 scales."""

    values: torch.Tensor
    scales: torch.Tensor
    element: str


def quantize_activations(x: torch.Tensor, element: str) -> QuantizedActivations:
    """Rounds each token to "int8", "int4", "e4m3" or "e5m2", as a layer itself would."""
    if element not in _ELEMENTS:
        element_named(element, tuple(TOKEN_DTYPES), "element")
    check_activations(x)
    values, scales = operators.routed_quantize_activations(
        x.detach(), forcing.backend, _ELEMENTS[element][0]
    )
    return QuantizedActivations(values, scales, element)


def linear(
    x: QuantizedActivations, layer: Linear, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The layer's output for activations that are quantized already, by default in its dtype."""
    if not isinstance(x, QuantizedActivations) or not isinstance(layer, Linear):
        raise TypeError(
            "expected QuantizedActivations and a sprat.Linear, "
            f"got {type(x).__name__} and {type(layer).__name__}"
        )
    values, scales, element = x
    scheme = layer._spec.scheme
    if element not in _ELEMENTS or _ELEMENTS[element][0] != scheme.input_element:
        wanted = scheme.input_element.label if scheme.input_element else "unquantized"
        raise ValueError(f"this {scheme.format} layer takes {wanted} activations, not {element}")
    if INPUT_ROTATION in layer._input_parts():
        raise ValueError("this layer rotates its inputs before it quantizes them; call it instead")
    if values.dtype != _ELEMENTS[element][1]:
        raise TypeError(f"{element} values must be {_ELEMENTS[element][1]}, not {values.dtype}")
    check_tensor(scales, "the scales", [torch.float32], [*values.shape[:-1], 1], values.device)
    dtype = dtype or layer._dtype
    operators.check_float(dtype, "dtype")
    bias = None if layer.bias is None else layer.bias.detach()
    return layer._multiply(values, bias, layer._activation_number, scales, dtype)
