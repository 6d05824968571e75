"""One process's shard of a layer, and the collectives around it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sprat.formats.activations import ACTIVATIONS


class Shard(nn.Module):
    def __init__(self, local: nn.Module, group: Any) -> None:
        super().__init__()
        self.local, self._group = local, group

    @property
    def weight(self) -> Any:
        """Model code reads its dtype."""
        return self.local.weight


class ColumnShard(Shard):
    """Takes all of the inputs, and gives this process's run of the outputs."""

    def forward(self, input: torch.Tensor) -> Any:
        x = _SumGradient.apply(input, self._group) if input.requires_grad else input
        return self.local(x)


class RowShard(Shard):
    """Takes this process's run of the inputs, and gives all of the outputs."""

    picks: torch.Tensor | None

    def __init__(
        self,
        local: nn.Module,
        group: Any,
        bias: nn.Parameter | None,
        activation: str | None = None,
        picks: torch.Tensor | None = None,
    ) -> None:
        """A weight with an input order takes `picks` from the inputs of all processes."""
        super().__init__(local, group)
        self.bias, self._activation = bias, activation
        self.register_buffer("picks", picks, persistent=False)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input
        if self.picks is not None:
            x = _Gather.apply(x, self._group).index_select(-1, self.picks)
        y: torch.Tensor = _Sum.apply(self.local(x), self._group)
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        return ACTIVATIONS[self._activation](y)


class ExpertsShard(Shard):
    """Takes every token and its routing, and gives the sum over all processes' experts."""

    def forward(self, *inputs: torch.Tensor) -> Any:
        shared = (_SumGradient.apply(t, self._group) if t.requires_grad else t for t in inputs)
        return _Sum.apply(self.local(*shared), self._group)


def refuse_saving(model: nn.Module) -> None:
    if any(isinstance(module, Shard) for module in model.modules()):
        raise ValueError("this process holds only its shard of the model; save before sharding")


def _summed(x: torch.Tensor, group: Any) -> torch.Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Sum(torch.autograd.Function):
    """Every process goes on to compute the same, so each has the whole gradient already."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(grad, ctx.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        runs = [x.new_empty(x.shape) for _ in range(group.size())]
        dist.all_gather(runs, x.contiguous(), group=group)
        return torch.cat(runs, -1)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(grad, ctx.group).chunk(ctx.group.size(), -1)[ctx.group.rank()], None
