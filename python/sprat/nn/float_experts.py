"""transformers' modules of float experts, which hold all of a layer's weights in two tensors."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from sprat.formats.experts import MOST_EXPERTS, ExpertWeights
from sprat.formats.gating import GATE_ACTIVATIONS, Gating, alternating_rows
from sprat.nn.experts import Experts, RepeatedExperts, copied_bias, repeated_ids


@dataclass(frozen=True)
class FloatExperts:
    module: Any
    gating: Gating
    is_transposed: bool
    is_concatenated: bool  # All of its gates come before its ups.
    is_repeated: bool

    @staticmethod
    def of(module: Any) -> FloatExperts | None:
        """None unless the module is known to compute what `sprat.Experts` can."""
        kind = type(module)
        is_repeated = kind.__name__ == "Llama4TextExperts" and "transformers" in kind.__module__
        # transformers' interface for experts sets these, and wraps the forward that it stands for.
        is_standard = "is_concatenated" in vars(module) and hasattr(kind.forward, "__wrapped__")
        if not (is_repeated or is_standard):
            return None
        up = "gate_up_proj" if is_repeated or module.has_gate else "up_proj"
        names = {up, "down_proj"}
        if is_standard and module.has_bias:
            names |= {f"{name}_bias" for name in names}
        if module.state_dict().keys() != names or len(module.down_proj) > MOST_EXPERTS:
            return None
        found = _gating_of(module, up == "gate_up_proj")
        is_transposed = is_repeated or module.is_transposed
        return found and FloatExperts(module, found[0], is_transposed, found[1], is_repeated)

    @property
    def names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.gating.has_gate else "up_proj", "down_proj"

    @property
    def weights(self) -> list[torch.Tensor]:
        """Both are [E, outputs, inputs], with rows in the module's order."""
        return [self.oriented(getattr(self.module, name)) for name in self.names]

    @property
    def biases(self) -> list[torch.Tensor | None]:
        return [getattr(self.module, f"{name}_bias", None) for name in self.names]

    @property
    def up_rows(self) -> torch.Tensor:
        """The order in which gates and ups alternate."""
        rows = self.weights[0].shape[1]
        return alternating_rows(rows) if self.is_concatenated else torch.arange(rows, device="cpu")

    def oriented(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.mT if self.is_transposed else weight

    def routing(self, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens and the ids in the arguments of a call."""
        x = inputs[0].flatten(0, -2)
        ids = repeated_ids(x, len(self.weights[0])) if self.is_repeated else inputs[1]
        return x, ids.flatten(0, -2)

    def quantized(self, weights: ExpertWeights) -> Experts:
        """With this module's biases."""
        (up_bias, down_bias), kind = self.biases, RepeatedExperts if self.is_repeated else Experts
        weights = replace(weights, up_bias=copied_bias(up_bias, self.up_rows), down_bias=down_bias)
        return kind(weights, self.gating, self.weights[0].dtype)


def _gating_of(module: Any, has_gate: bool) -> tuple[Gating, bool] | None:
    """By trying it, since each model has its own names and code for this."""

    def setting(name: str) -> Any:
        value = getattr(module, name, getattr(module, f"swiglu_{name}", None))
        return value if isinstance(value, int | float) and 0 < value < math.inf else None

    limit, alpha = setting("limit"), setting("alpha") or 1.0
    sizes = [0.3, 1.1, 2.3, 4.0, 9.0, 300.0, 2.0 * (limit or 1)]
    values = torch.tensor(sizes + [-size for size in sizes], dtype=torch.float64, device="cpu")
    y = torch.cartesian_prod(values, values).view(1, -1)
    if not has_gate:
        theirs = module.act_fn(y)
    elif hasattr(module, "_apply_gate"):
        theirs = module._apply_gate(y)
    else:
        theirs = module.act_fn(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]
    choices = (GATE_ACTIVATIONS, (None, limit), (1.0, alpha), (0.0, 1.0), (has_gate, False))
    for activation, *numbers, is_concatenated in itertools.product(*choices):
        try:
            gating = Gating(activation, has_gate, *numbers)
        except ValueError:
            continue
        ours = gating(y[:, alternating_rows(y.numel())] if is_concatenated else y)
        if torch.allclose(ours, theirs.double(), rtol=1e-6, atol=1e-6):
            return gating, is_concatenated
    return None


def float_experts(module: nn.Module) -> FloatExperts:
    if (found := FloatExperts.of(module)) is None:
        raise TypeError(f"sprat has no kernel for the experts of {type(module).__name__}")
    return found
