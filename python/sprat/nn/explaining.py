"""Why a layer runs where it does."""

from typing import Any

from sprat.nn.experts import Experts
from sprat.nn.linear import Linear
from sprat.runtime.backends import forcing
from sprat.runtime.selection import Explanation, GroupedSpec, explain_choice


def explain(layer: Linear | Experts) -> Explanation:
    """Which back end and kernel run this layer, at its device and dtype, and why no other does."""
    if not isinstance(layer, Linear | Experts):
        raise TypeError(f"expected a sprat.Linear or sprat.Experts, got {type(layer).__name__}")
    held: Any = layer if isinstance(layer, Linear) else layer._up
    spec = held._spec if isinstance(layer, Linear) else GroupedSpec.of_stack(held._spec)
    return explain_choice(spec, held._packed.device, held._dtype, forcing.backend)
