"""What comes between the two GEMMs of an expert or an MLP."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sprat.formats.activations import ACTIVATIONS, activation_number

GATE_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
# GELU's tanh form is g * sigmoid(slope * g + cubic * g^3).
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715 * _TANH_SLOPE


@dataclass(frozen=True)
class Gating:
    """`activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.

    "silu" is `g * sigmoid(alpha * g)`. With no gate, it is `activation(up)`.
    """

    activation: str = "silu"
    has_gate: bool = True
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.activation not in GATE_ACTIVATIONS:
            raise ValueError(f"activation must be in {GATE_ACTIVATIONS}; got {self.activation!r}")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit must be positive, or None; got {self.limit}")
        if not (0 < self.alpha < math.inf and math.isfinite(self.up_offset)):
            raise ValueError("alpha must be positive and finite, and up_offset finite")
        if self.alpha != 1 and self.activation != "silu":
            raise ValueError(f"alpha is for silu, and not for {self.activation}")
        is_plain = (self.limit, self.alpha, self.up_offset) == (None, 1, 0)
        if not self.has_gate and (self.activation == "gelu_tanh" or not is_plain):
            raise ValueError("experts with no gate take no limit, alpha, up_offset or gelu_tanh")

    def __call__(self, y: torch.Tensor) -> torch.Tensor:
        """Of the first GEMM's outputs, in which gates and ups alternate."""
        return apply_gating(y, *self.numbers())

    def numbers(self) -> tuple[int, tuple[float, ...]]:
        """As operators take it: an activation, and the floats of SpratGate in abi/sprat.h."""
        if not self.has_gate:
            return activation_number(self.activation), ()
        clamp = (float(self.limit or math.inf), float(self.up_offset))
        if self.activation == "gelu_tanh":
            return activation_number("silu"), (*clamp, _TANH_SLOPE, _TANH_CUBIC)
        return activation_number(self.activation), (*clamp, float(self.alpha), 0.0)


def apply_gating(y: torch.Tensor, activation: int, gate: Sequence[float]) -> torch.Tensor:
    function = list(ACTIVATIONS.values())[activation]
    if not gate:
        return function(y)
    limit, up_offset, slope, cubic = gate
    g, up = y[..., ::2], y[..., 1::2]
    if limit < math.inf:
        g, up = g.clamp(max=limit), up.clamp(-limit, limit)
    g = function(g) if (slope, cubic) == (1, 0) else g * (g * (slope + cubic * g * g)).sigmoid()
    return g * (up + up_offset if up_offset else up)


def alternating_rows(rows: int) -> torch.Tensor:
    """The order that takes all gates and then all ups to gates and ups in turn."""
    return torch.arange(rows, device="cpu").view(2, -1).T.flatten()
