"""Tensor parallelism."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from sprat.formats.experts import ExpertWeights
from sprat.formats.spec import INPUT_ORDER
from sprat.nn.experts import Experts
from sprat.nn.float_layers import float_weight
from sprat.nn.linear import Linear
from sprat.nn.merging import forget_stale_merges
from sprat.nn.plans import COLUMN, EXPERT, INNER, ROW, check_degree, splits_of
from sprat.nn.shards import ColumnShard, ExpertsShard, RowShard, Shard

Model = TypeVar("Model", bound=nn.Module)


def shard(model: Model, mesh: Any, plan: Mapping[str, str] | None = None) -> Model:
    """Keeps this process's shard of each planned layer, and moves the model to its device.

    Every process of `mesh`, a one-dimensional `DeviceMesh`, calls this on the same model. `plan`
    maps names, as in `quantize`'s `skip`, to "column" or "row"; the first that matches counts. A
    column layer gives a run of its outputs, and a row layer takes such a run and gives the sum over
    all processes. Experts are split along their "inner" size, or by "expert". The default plan is
    for Llama-style models. If one is refused, none is split.
    """
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh; got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"the mesh has {mesh.ndim} dimensions; pick one, as in mesh['tp']")
    splits = splits_of(model, plan)
    check_degree(model, splits, mesh.size())
    device = torch.empty(0, device=mesh.device_type).device
    for name, split in splits.items():
        layer = model.get_submodule(name)
        make = _MAKERS[split.way]
        model.set_submodule(name, make(layer, mesh.get_group(), device).train(layer.training))
    forget_stale_merges(model)
    return model.to(device)


def _column_shard(layer: Any, group: Any, device: torch.device) -> Shard:
    index, count = group.rank(), group.size()
    local: nn.Module
    if isinstance(layer, Linear):
        length = layer.out_features // count
        weight = layer.quantized_weight().narrow(0, index * length, length)
        local = Linear(weight.to(device), None, layer._dtype, layer._activation)
    else:
        local = _float_shard(layer, 0, index, count)
    if layer.bias is not None:
        local.bias = _part_of(layer.bias, 0, index, count)
    return ColumnShard(local, group)


def _row_shard(layer: Any, group: Any, device: torch.device) -> Shard:
    index, count = group.rank(), group.size()
    if not isinstance(layer, Linear):
        return RowShard(_float_shard(layer, 1, index, count), group, layer.bias)
    weight, length = layer.quantized_weight(), layer.in_features // count
    order = weight.tensors.pop(INPUT_ORDER, None)
    local = Linear(weight.narrow(1, index * length, length).to(device), None, layer._dtype)
    picks = None if order is None else order.chunk(count)[index].clone()
    return RowShard(local, group, layer.bias, layer._activation, picks)


def _inner_shard(layer: Experts, group: Any, device: torch.device) -> Shard:
    weights = layer._weights().inner_shard(group.rank(), group.size())
    return ExpertsShard(_with_weights(layer, weights.to(device), 0), group)


def _expert_shard(layer: Experts, group: Any, device: torch.device) -> Shard:
    first, end = (layer.num_experts * (group.rank() + more) // group.size() for more in (0, 1))
    weights = layer._weights().run_of_experts(first, end - first)
    return ExpertsShard(_with_weights(layer, weights.to(device), first), group)


def _with_weights(layer: Experts, weights: ExpertWeights, first_expert: int) -> Experts:
    local = type(layer)(weights, layer._gating, layer._up._dtype)
    local._first_expert, local._all_experts = first_expert, layer.num_experts
    for part, whole in ((local._up, layer._up), (local.down_proj, layer.down_proj)):
        if part.bias is not None and whole.bias is not None:
            part.bias.requires_grad_(whole.bias.requires_grad)
    return local


def _float_shard(layer: nn.Module, dim: int, index: int, count: int) -> nn.Linear:
    weight = _part_of(float_weight(layer), dim, index, count)
    local = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    local.weight = weight
    return local


def _part_of(whole: torch.Tensor, dim: int, index: int, count: int) -> nn.Parameter:
    """A copy, so that the whole can be freed."""
    part = whole.detach().chunk(count, dim)[index].clone(memory_format=torch.contiguous_format)
    return nn.Parameter(part, whole.requires_grad)


_MAKERS: dict[str, Any] = {
    COLUMN: _column_shard,
    ROW: _row_shard,
    INNER: _inner_shard,
    EXPERT: _expert_shard,
}
