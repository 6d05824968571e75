"""Moves the activation of vLLM's gated MLPs into the kernel of their gate and up."""

import operator
from typing import Any

from torch import nn

from sprat.nn.merging import ChildrenAsLeaves
from sprat.vllm import compat
from sprat.vllm.shard import Shard


def fuse_gates(model: nn.Module) -> int:
    """Returns how many it fused. An adapter would need the gates and ups as they were."""
    count = 0
    for mlp in list(model.modules()):
        layer: Any = mlp._modules.get("gate_up_proj")
        shard = getattr(layer, "sprat", None)
        if (
            not isinstance(shard, Shard)
            or type(mlp._modules.get("act_fn")) is not compat.SiluAndMul
        ):
            continue
        is_plain = layer.bias is None and not layer.gather_output and layer.return_bias
        if is_plain and _only_feeds_activation(mlp) and shard.take_gate():
            mlp.act_fn = nn.Identity()
            count += 1
    return count


def _only_feeds_activation(mlp: nn.Module) -> bool:
    try:
        nodes = ChildrenAsLeaves().trace(mlp).nodes
        (layer,), (activation,) = (
            [node for node in nodes if node.target == name] for name in ("gate_up_proj", "act_fn")
        )
        (output,) = (user for user in layer.users if user.users)
    except Exception:  # Model code may do anything with a proxy.
        return False
    is_first = output.target is operator.getitem and output.args[1] == 0
    return is_first and [*output.users] == [activation]
