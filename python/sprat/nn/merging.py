"""Finds the layers of a model that can share a launch."""

import functools
from typing import Any

from torch import nn

from sprat.nn.gated_mlp import GatedMlp
from sprat.nn.linear import Linear
from sprat.nn.merged import MergedLinear, Merger

# A wrong guess costs only time: outputs are shared only among calls on the same tensor.
_PROJECTIONS = [
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
]
_GATES_AND_UPS = [("gate_proj", "up_proj"), ("w1", "w3"), ("wi_0", "wi_1")]
_ALIGNMENT = 8  # Of each layer's outputs, which attention kernels read 16 bytes at a time.


def merge_layers(model: nn.Module) -> None:
    forget_stale_merges(model)
    for name, parent in list(model.named_modules()):
        if "cross" in name or "encoder_attn" in name:
            continue
        for names in _PROJECTIONS + _GATES_AND_UPS:
            layers: list[Any] = [parent._modules.get(name) for name in names]
            if not all(map(_is_mergeable, layers)) or len(set(layers)) < len(layers):
                continue
            mlp = GatedMlp.of(parent, *names) if names in _GATES_AND_UPS else None
            merger = Merger(layers, alternates=mlp is not None)
            if merger.merge():
                forward: Any = functools.partial(merger.sharing_outputs, parent.forward)
                if mlp:
                    forward = functools.partial(mlp.forward, parent, forward)
                parent.forward = forward


def forget_stale_merges(model: nn.Module) -> None:
    """A parent's wrapped forward keeps the layers that it merged, even once they are replaced."""
    for parent in model.modules():
        wrapped = forward = vars(parent).get("forward")
        while isinstance(forward, functools.partial) and _is_ours(forward):
            forward = forward.args[-1]
        if forward is wrapped or any(isinstance(c, MergedLinear) for c in parent.children()):
            continue
        del parent.forward
        if forward != parent.forward:
            vars(parent)["forward"] = forward


def _is_ours(forward: functools.partial[Any]) -> bool:
    return isinstance(getattr(forward.func, "__self__", None), Merger | GatedMlp)


def _is_mergeable(layer: Any) -> bool:
    if type(layer) is not Linear or layer._packed.is_meta or "forward" in vars(layer):
        return False
    is_plain = not layer._activation and len(layer._sharers) == 1 and not layer._bad_writes
    return is_plain and layer.out_features % _ALIGNMENT == 0
