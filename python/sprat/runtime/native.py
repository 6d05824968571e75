"""Calls the binding's operators that allocate."""

from collections.abc import Callable
from typing import Any

import torch


def call(operator: Callable[..., Any], *arguments: Any) -> Any:
    """The stable ABI raises only RuntimeError, and callers retry a smaller batch by its type."""
    try:
        return operator(*arguments)
    except RuntimeError as error:
        if str(error).startswith("sprat: out of memory"):
            raise torch.OutOfMemoryError(str(error)) from None
        raise
