"""Recognises a gated MLP, and runs its gate, up and activation in one launch."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

from sprat.formats.gating import GATE_ACTIVATIONS, Gating
from sprat.nn.hooks import has_hooks
from sprat.nn.linear import Linear
from sprat.nn.merged import MergedLinear
from sprat.runtime.gradients import needs_gradients
from sprat.runtime.selection import GroupedSpec, direct_routes


class GatedMlp:
    """Stands for a forward that is exactly `down(activation(gate(x)) * up(x))`."""

    def __init__(self, names: list[str], activation: nn.Module, gating: Gating) -> None:
        self.gate, self.up, self.activation, self.down = names
        self.activation_type, self.numbers = type(activation), gating.numbers()

    @staticmethod
    def of(parent: Any, gate: str, up: str) -> "GatedMlp | None":
        layer = parent._modules[gate]
        if not has_gated_kernel(layer) or layer.out_features != parent._modules[up].out_features:
            return None
        names = _traced_names(parent)
        if not names or names[:2] != [gate, up]:
            return None
        gating = _gating_like(activation := parent._modules[names[2]])
        return GatedMlp(names, activation, gating) if gating else None

    def forward(
        self, parent: nn.Module, unfused: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        modules: Any = parent._modules
        gate, up, activation = modules[self.gate], modules[self.up], modules[self.activation]
        is_as_found = (
            isinstance(gate, MergedLinear)
            and isinstance(up, MergedLinear)
            and gate._merger is up._merger
            and type(activation) is self.activation_type
            and not (gate._bad_writes or up._bad_writes)
            and not (has_hooks(gate) or has_hooks(up) or has_hooks(activation))
        )
        if not is_as_found or len(args) != 1 or kwargs or torch._C._is_any_autocast_enabled():
            return unfused(*args, **kwargs)
        x = args[0]
        if needs_gradients(x, gate.bias, up.bias) or forward_ad._current_level >= 0:
            return unfused(x)
        number, numbers = self.numbers
        return modules[self.down](
            Linear._multiply(gate, x, gate._merger.bias(), number, gate=numbers)
        )


class ChildrenAsLeaves(torch.fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def has_gated_kernel(layer: Linear) -> bool:
    """A back end has a gate in its epilogue if it has kernels for experts."""
    grouped = GroupedSpec.of_stack(layer._spec)
    return direct_routes(grouped, layer._packed.device, layer._home) == layer._routes


def _traced_names(parent: nn.Module) -> list[str] | None:
    """Those of its gate, up, activation and down, if it is a gated MLP and no more."""
    if "forward" in vars(parent):
        return None
    try:
        x, *steps, output = ChildrenAsLeaves().trace(parent).nodes
        down: Any = output.args[0]
        (product,) = down.args
        activation, up = product.args
        (gate,) = activation.args
    except Exception:  # Model code may do anything with a proxy.
        return None
    calls = [gate, up, activation, down]
    is_gated = {*steps} == {*calls, product} and product.target is operator.mul
    are_plain = all(
        c.op == "call_module" and c.target in parent._modules and not c.kwargs for c in calls
    )
    return (
        [call.target for call in calls]
        if is_gated and are_plain and gate.args == up.args == (x,)
        else None
    )


def _gating_like(activation: nn.Module) -> Gating | None:
    """By trying it, since each model has its own classes for these."""
    if activation.state_dict():
        return None
    gates = torch.linspace(-300, 300, 6001, dtype=torch.float64, device="cpu")
    theirs, pairs = activation(gates.clone()), torch.stack([gates, torch.ones_like(gates)], 1)
    gatings = map(Gating, GATE_ACTIVATIONS)
    return next((g for g in gatings if torch.allclose(g(pairs)[:, 0], theirs, 1e-6, 1e-6)), None)
