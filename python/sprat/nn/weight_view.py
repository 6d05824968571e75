"""What the `weight` of a quantized layer is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from sprat.nn.watched import WatchedTensor


def refuse_write() -> NoReturn:
    raise RuntimeError("the weight of a quantized layer is read-only; quantize a new one")


class WeightView(torch.Tensor):
    """A read-only weight that is dequantized only if its values are used.

    Model code reads `layer.weight.dtype` on every step, and now and then multiplies by
    `layer.weight`. The first must cost nothing, and the second must be right.
    """

    values_of: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(
        cls: type[WeightView],
        values_of: Callable[[], torch.Tensor],
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> WeightView:
        view: WeightView = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device
        )
        view.values_of = values_of
        return view

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            refuse_write()
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        refuse_write()

    # These three read a tensor's memory without going through an operator.
    def __repr__(self, *, tensor_contents=None) -> str:  # type: ignore[no-untyped-def, override]
        return repr(self.values_of())

    def tolist(self) -> list[Any]:
        return self.values_of().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return WatchedTensor.over(self.values_of(), refuse_write).numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # `.data` too.
            view = args[0]
            return cls(view.values_of, view.shape, view.dtype, view.device)
        kwargs = kwargs or {}
        if any(isinstance(leaf, cls) for leaf in tree_leaves(_written(func, args, kwargs))):
            refuse_write()
        # A view is watched through its count of writes, which an inference tensor lacks.
        with torch.inference_mode(False) if func.is_view else contextlib.nullcontext():
            args, kwargs = tree_map_only(cls, lambda view: view.values_of(), (args, kwargs))
            result = func(*args, **kwargs)
            watch = functools.partial(WatchedTensor.over, on_write=refuse_write)
            return tree_map_only(torch.Tensor, watch, result) if func.is_view else result


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to. Collectives say so only by their names."""
    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in arguments if argument.is_write]
    return [*written, args[0]] if func._schema.name.endswith("_") else written
