"""Activations that are sparsified to 2:4, against a dense FP8 weight."""

import math
from typing import Literal

import torch

from sprat.formats.activations import activation_number
from sprat.formats.elements import FLOAT_ELEMENTS, FP8, TOKEN_DTYPES, element_named
from sprat.ops.checks import check_activations, check_tensor
from sprat.runtime import sparse_activations
from sprat.runtime.backends import forcing

_FP8 = {element.label: int(element) for element in FP8}
_FP8_DTYPES = [TOKEN_DTYPES[element] for element in FP8]


class SparseActivations:
    """What `sparsify_activations` returns: FP8 values in one back end's own layout."""

    def __init__(self, x: torch.Tensor, packed: torch.Tensor, element: int, forced: str) -> None:
        """Not public: the arguments may change."""
        self.shape, self._packed = x.shape, packed
        self._kind = (element, x.dtype, forced)

    def dequantize(self) -> torch.Tensor:
        """In fp32, with zeros where they were pruned."""
        m, k = math.prod(self.shape[:-1]), self.shape[-1]
        return sparse_activations.dequantize(self._packed, m, k, *self._kind).reshape(self.shape)


def sparsify_activations(
    x: torch.Tensor,
    element: str = "e4m3",
    *,
    by: Literal["magnitude", "value"] = "magnitude",
    relu2: bool = False,
) -> SparseActivations:
    """Keeps the largest two of every four, after relu2 if asked, and rounds each token to FP8."""
    if element not in _FP8:
        element_named(element, FP8, "element")
    if by not in ("magnitude", "value"):
        raise ValueError(f"by must be 'magnitude' or 'value'; got {by!r}")
    check_activations(x)
    tokens, forced = x.detach().reshape(-1, x.shape[-1]), forcing.backend
    packed = sparse_activations.sparsify(tokens, _FP8[element], by == "magnitude", relu2, forced)
    return SparseActivations(x, packed, _FP8[element], forced)


def sparse_linear(
    x: SparseActivations,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
) -> torch.Tensor:
    """`activation(x (weight * weight_scales)^T + bias)`, in the type that x was made from.

    `weight` is finite [N, K] FP8, and `weight_scales` fp32 [N, 1].
    """
    if not isinstance(x, SparseActivations):
        raise TypeError(f"expected SparseActivations, got {type(x).__name__}")
    *leading, k = x.shape
    n, device = len(weight) if isinstance(weight, torch.Tensor) else 0, x._packed.device
    check_tensor(weight, "weight", _FP8_DTYPES, [n, k], device)
    check_tensor(weight_scales, "weight_scales", [torch.float32], [n, 1], device)
    if bias is not None:
        check_tensor(bias := bias.detach(), "bias", list(FLOAT_ELEMENTS), [n], device)
    dense = (weight.detach(), weight_scales.detach(), bias, activation_number(activation))
    y: torch.Tensor = sparse_activations.multiply(x._packed, math.prod(leading), *x._kind, *dense)
    return y.view(*leading, n)
