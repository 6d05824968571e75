"""A float model whose blocks are in memory only while they are wanted."""

import contextlib
import functools
import gc
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from sprat.checkpoints.opening import Checkpoint
from sprat.integrations.load import model_of
from sprat.nn.packed import PackedLayer
from sprat.nn.rescaling import forgo_rescaling

_FEW_BYTES = 1 << 20


class PagedModel:
    """Its blocks are the children of its outermost lists. The rest of it stays in memory."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        self._checkpoint, self.device = checkpoint, device
        self._keys: dict[str, list[str]] = {}  # In the checkpoint, of each block that is paged.
        self.model = model_of(checkpoint, device, dtype, self._defer_blocks)
        self._dtype = dtype or self.model.config.dtype
        self.blocks = blocks_of(self.model)
        forgo_rescaling(self.model)

    def is_paged(self, block: str) -> bool:
        return block in self._keys

    def page_in(self, block: str) -> None:
        """transformers loads it, into a model that has placeholders for all else."""
        if not self.is_paged(block):
            return
        keys = self._keys[block]
        other = next(key for key in self._checkpoint.tensors if key not in keys)
        defer = functools.partial(_all_but, block, other)
        with _quietly():
            loaded = model_of(self._checkpoint, self.device, self._dtype, defer, [*keys, other])
        tensors = loaded.get_submodule(block).state_dict()
        self.model.get_submodule(block).load_state_dict(tensors, assign=True)
        del loaded
        if sum(tensor.nbytes for tensor in tensors.values()) > _FEW_BYTES:
            gc.collect()  # The loader's cycles would hold the block until the collector's turn.

    def page_out(self, block: str) -> None:
        if self.is_paged(block):
            _let_go(self.model.get_submodule(block))

    def _defer_blocks(self, model: Any, targets: dict[str, str]) -> dict[str, list[str]]:
        ties, names = model.all_tied_weights_keys, model.state_dict().keys()
        groups: dict[str, list[str]] = {}
        for block in blocks_of(model):
            keys = [key for key, name in targets.items() if name.startswith(f"{block}.")]
            is_tied = any(name.startswith(f"{block}.") for name in (*ties, *ties.values()))
            if keys and not is_tied and len(keys) < len(targets):
                self._keys[block] = keys
                its_names = [name for name in names if name.startswith(f"{block}.")]
                groups |= dict.fromkeys(keys, its_names)
        return groups


def blocks_of(model: nn.Module, prefix: str = "") -> list[str]:
    found = []
    for name, child in model.named_children():
        is_block = isinstance(model, nn.ModuleList) and type(child).forward is not nn.Module.forward
        found += [prefix + name] if is_block else blocks_of(child, f"{prefix}{name}.")
    return found


def _all_but(block: str, key: str, model: Any, _: Any) -> dict[str, list[str]]:
    names: Collection[str] = model.state_dict().keys() - model.all_tied_weights_keys.keys()
    return {key: sorted(name for name in names if not name.startswith(f"{block}."))}


def _let_go(block: nn.Module) -> None:
    from sprat.integrations.deferring import placeholder

    for module in block.modules():
        if isinstance(module, PackedLayer):
            module.to("meta")
            continue
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(placeholder(parameter, parameter.device), False))
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                setattr(module, name, placeholder(buffer, buffer.device))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    from transformers.utils import logging

    was_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            logging.enable_progress_bar()
