"""Batch invariance: a token's output has the same bits wherever it stands, in any batch."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import torch

VARIABLE = "SPRAT_BATCH_INVARIANT"
_PLAN = -1  # SPRAT_BATCH_INVARIANT in abi/sprat.h.


class _Invariance(threading.local):
    def __init__(self) -> None:
        self.plan = 0 if os.environ.get(VARIABLE, "") in ("", "0") else _PLAN


invariance = _Invariance()


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Makes this thread's sprat layers give each token the same bits in any batch."""
    previous, invariance.plan = invariance.plan, _PLAN
    try:
        yield
    finally:
        invariance.plan = previous


def stay_batch_invariant() -> None:
    """For this thread, and for those and the processes that are yet to call a layer."""
    os.environ[VARIABLE], invariance.plan = "1", _PLAN


def token_by_token(function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """For the reference, since torch's GEMMs add in an order that depends on the batch."""
    if tensors[0].numel() == 0:
        return function(*tensors)
    rows = (tensor.reshape(-1, tensor.shape[-1]).split(1) for tensor in tensors)
    results = [function(*map(torch.clone, token)) for token in zip(*rows, strict=True)]
    return torch.cat(results).view(*tensors[0].shape[:-1], -1)
