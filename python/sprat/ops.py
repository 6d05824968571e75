"""Functional operators, for people who write serving engines. None of them has gradients."""

from typing import NamedTuple

import torch

from sprat.formats.elements import TOKEN_DTYPES, element_named
from sprat.formats.tinygemm import dequantize_tinygemm, unpack_tinygemm
from sprat.nn.linear import Linear
from sprat.runtime import operators
from sprat.runtime.backends import forcing

__all__ = [
    "QuantizedActivations",
    "dequantize_tinygemm",
    "linear",
    "quantize_activations",
    "unpack_tinygemm",
]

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
    operators.check_float(x.dtype)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x needs a last dimension that is not empty; got shape {list(x.shape)}")
    values, scales = operators.routed_round_tokens(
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
    if values.dtype != _ELEMENTS[element][1]:
        raise TypeError(f"{element} values must be {_ELEMENTS[element][1]}, not {values.dtype}")
    shape, device = [*values.shape[:-1], 1], values.device
    if (scales.dtype, list(scales.shape), scales.device) != (torch.float32, shape, device):
        raise ValueError(
            f"the scales must be torch.float32 of shape {shape} on {device}, "
            f"but are {scales.dtype} of shape {list(scales.shape)} on {scales.device}"
        )
    dtype = dtype or layer._dtype
    operators.check_float(dtype, "dtype")
    return layer._multiply_rounded(values, scales, dtype)
