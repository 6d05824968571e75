"""Sample inputs, as users give them."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, module: nn.Module) -> Any:
        return module(*self.args, **self.kwargs)


def calls_of(model: nn.Module, batches: Iterable[Any]) -> list[Call]:
    """A batch is a tensor, a sequence of arguments, or a mapping of keywords."""
    if isinstance(batches, torch.Tensor):
        batches = batches.split(1)
    elif isinstance(batches, Mapping | str):
        batches = [batches]
    elif not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"calibration must be batches of sample inputs; got {batches!r}")
    calls = [_call_of(batch) for batch in batches]
    if not calls:
        raise ValueError("calibration has no batches")
    if "use_cache" in inspect.signature(model.forward).parameters:
        # A block is run twice on one input, and a cache would remember the first time.
        calls = [Call(args, {**kwargs, "use_cache": False}) for args, kwargs in calls]
    device = next(model.parameters()).device
    moved: list[Call] = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), calls)
    return moved


def _call_of(batch: Any) -> Call:
    if isinstance(batch, torch.Tensor):
        return Call((batch,), {})
    if isinstance(batch, Mapping):
        return Call((), dict(batch))
    if isinstance(batch, tuple | list) and any(isinstance(part, torch.Tensor) for part in batch):
        return Call(tuple(batch), {})
    raise TypeError(
        "a calibration batch must be a tensor, or a tuple or dict of the model's arguments, such "
        f"as a tokenizer returns with return_tensors='pt'; got {type(batch).__name__}"
    )
