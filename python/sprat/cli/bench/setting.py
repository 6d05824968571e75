"""What a run times, and what it takes to be timed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sprat.cli.bench.timing import ROTATION_BYTES, Layer
from sprat.formats.scheme import Scheme


@dataclass(frozen=True)
class Setting:
    scheme: Scheme
    device: torch.device
    dtype: torch.dtype
    is_interleaved: bool = False

    def options(self) -> dict[str, Any]:
        """For quantizing random weights, whose quality does not matter."""
        return self.scheme.options() | {"prune": "magnitude" if self.scheme.is_sparse else None}


@dataclass(frozen=True)
class Contender:
    name: str
    # From a float layer to copies that hold at least ROTATION_BYTES of weights between them.
    copies_of: Callable[[nn.Linear], list[Layer]]
    backend: str | None = None
    # What is done to the input before the clock starts.
    prepare: Callable[[torch.Tensor], Any] = lambda x: x


def copy_count(linear: nn.Linear, bits: float) -> int:
    most = 1024  # Tiny layers are bound by the launch, wherever their weights come from.
    return min(math.ceil(ROTATION_BYTES * 8 / (linear.weight.numel() * bits)), most)
