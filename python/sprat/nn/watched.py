"""Copies of a layer's weight that notice when they are written to, so that no write is lost."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class WatchedTensor(torch.Tensor):
    """Calls back after a write to it or to a view of it. Its copies are plain tensors."""

    on_write: Callable[[], None]

    @staticmethod
    def over(tensor: torch.Tensor, on_write: Callable[[], None]) -> WatchedTensor:
        watched = tensor.as_subclass(WatchedTensor)
        watched.on_write = on_write
        return watched

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self.copy_(value)
        else:
            super().__setattr__(name, value)

    def numpy(self, *, force: bool = False) -> Any:
        array = self._plain().numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self, *, tensor_contents=None) -> str:  # type: ignore[no-untyped-def, override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)

    def _plain(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            watched = [t for t in tree_leaves((args, kwargs)) if isinstance(t, cls)]
            versions = [tensor._version for tensor in watched]
            result = func(*args, **kwargs or {})
            for tensor, version in zip(watched, versions, strict=True):
                if tensor._version != version:
                    tensor.on_write()

            def watch_if_view(new: torch.Tensor) -> torch.Tensor:
                is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
                bases = (tensor for tensor in watched if is_alias(new, tensor))
                base = None if isinstance(new, cls) else next(bases, None)
                return new if base is None else cls.over(new, base.on_write)

            has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result))
            return tree_map_only(torch.Tensor, watch_if_view, result) if has_tensors else result
