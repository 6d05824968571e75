"""Moves the activation of vLLM's gated MLPs into the kernel of their gate and up."""

import copy
import operator
from typing import Any

from torch import nn

from sprat.nn.gated_mlp import ChildrenAsLeaves
from sprat.vllm import compat
from sprat.vllm.shard import Shard


def fuse_gates(model: nn.Module) -> int:
    """Returns how many it fused. An adapter would need the gates and ups as they were."""
    count = 0
    for mlp in list(model.modules()):
        layer: Any = mlp._modules.get("gate_up_proj")
        shard = getattr(layer, "sprat", None)
        if not isinstance(shard, Shard) or not (silu := compat.path_of_silu(mlp)):
            continue
        is_plain = layer.bias is None and not layer.gather_output
        if is_plain and _only_feeds_activation(mlp) and shard.take_gate():
            mlp.set_submodule(silu, nn.Identity())
            count += 1
    return count


def _only_feeds_activation(mlp: Any) -> bool:
    try:
        # fx traces a class's forward, and vLLM may have given the instance another.
        twin = copy.copy(mlp)
        twin.__class__ = type("Twin", (type(mlp),), {"forward": mlp.forward.__func__})
        nodes = [node for node in ChildrenAsLeaves().trace(twin).nodes if node.op == "call_module"]
        (output,), (activation,) = (
            [node for node in nodes if node.target == name] for name in ("gate_up_proj", "act_fn")
        )
        if mlp.gate_up_proj.return_bias:
            (output,) = (user for user in output.users if user.users)
            if output.target is not operator.getitem or output.args[1] != 0:
                return False
    except Exception:  # Model code may do anything with a proxy.
        return False
    return [*output.users] == [activation]
