"""What `Linear.weight` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_READ_ONLY = "the weight of a sprat.Linear is read-only; quantize a new one"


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

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(_READ_ONLY)

    # These three read a tensor's memory without going through an operator.
    def __repr__(self, *, tensor_contents=None) -> str:  # type: ignore[no-untyped-def, override]
        return repr(self.values_of())

    def tolist(self) -> list[Any]:
        return self.values_of().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.values_of().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # `.data` too.
            view = args[0]
            return cls(view.values_of, view.shape, view.dtype, view.device)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda view: view.values_of(), (args, kwargs or {}))
        return func(*args, **kwargs)
