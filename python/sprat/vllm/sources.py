"""A checkpoint's quantized layers, as markers that vLLM's models can load like float weights.

Each model renames, merges, reorders and shards its weights in code of its own, which is right for
float ones. So that code is given a marker: a narrow matrix of numbers, with a row for each of the
layer's outputs. Where the numbers end up shows which outputs and inputs a process is to keep.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sprat.checkpoints.schemes import bitsandbytes
from sprat.checkpoints.schemes.base import FLOATS, CheckpointScheme, split_key

Weights = Iterable[tuple[str, torch.Tensor]]

_PARTS = re.compile(
    r"qweight|qzeros|scales|g_idx|compressed|bitmask|shape|weight[._].+|activation_scale"
    r"|(in|out)put_\w*(scale|point)"
)
_ROWS = 1 << 32


@dataclass(eq=False)
class Source:
    """One layer of the checkpoint. A float one has no parts but `weight`, and no name."""

    name: str
    parts: dict[str, torch.Tensor]
    has_bias: bool = False

    @property
    def outputs(self) -> int:
        if bitsandbytes.SCALES_PART in self.parts:
            return int(bitsandbytes.state_of(self.name, self.parts)["shape"][0])
        for part, dim in (("scales", -1), ("weight_packed", 0), ("compressed", 0), ("weight", 0)):
            if part in self.parts and self.parts[part].dim() > 1:
                return self.parts[part].shape[dim]
        has = ", ".join(sorted(self.parts))
        raise ValueError(
            f"the checkpoint lacks the codes or the scales of {self.name}; it has {has}"
        )


class Markers:
    def __init__(self, processes: int) -> None:
        # Enough for each process to get a run, and never one, which a copy would broadcast.
        self.columns = 2 * processes
        self._sources: list[Source | None] = [None]  # vLLM pads with zeros.

    def new(self, source: Source) -> torch.Tensor:
        self._sources.append(source)
        first = (len(self._sources) - 1) * _ROWS * self.columns
        numbers = torch.arange(first, first + source.outputs * self.columns, device="cpu")
        return numbers.view(-1, self.columns)

    def is_intact(self, marker: torch.Tensor) -> bool:
        """Whether nothing but its rows has been moved."""
        columns = torch.arange(self.columns, device=marker.device)
        return marker.shape[1:] == columns.shape and bool((marker % self.columns == columns).all())

    def runs(self, numbers: torch.Tensor) -> Iterator[tuple[int, Any, torch.Tensor]]:
        """In a column of loaded markers: each run's first place, its source, and its rows there."""
        rows, first = numbers // self.columns, 0
        indices, counts = (rows // _ROWS).unique_consecutive(return_counts=True)
        for index, count in zip(indices.tolist(), counts.tolist(), strict=True):
            if index > 0:
                yield first, self._sources[index], rows[first : first + count] % _ROWS
            first += count


def quantized_last(
    weights: Weights, scheme: CheckpointScheme | None, left_to_vllm: list[str]
) -> Iterator[tuple[str, torch.Tensor | Source]]:
    """Only the last file shows that a layer has no more parts. Until then they are only mapped."""
    held: dict[str, dict[str, torch.Tensor]] = {}
    biased = set()
    for key, tensor in weights:
        name, part = split_key(key)
        is_codes = part == "weight" and tensor.dtype not in (*FLOATS, torch.float64)
        if any(re.search(pattern, key) for pattern in left_to_vllm):
            yield key, tensor
        elif is_codes or (scheme and _PARTS.fullmatch(part)):
            held.setdefault(name, {})[part] = tensor.cpu()
        else:
            if part == "bias" and tensor.any():  # AutoGPTQ gave every layer one of zeros.
                biased.add(name)
            yield key, tensor
    for name, parts in held.items():
        if scheme and scheme.is_quantized(name, parts):
            yield f"{name}.weight", Source(name, parts, name in biased)
        elif "weight" in parts:
            raise ValueError(f"{name}.weight holds codes, but the checkpoint lacks its scales")
        else:
            yield from ((f"{name}.{part}", tensor) for part, tensor in parts.items())
