"""2:4 sparsity: of every four inputs, a quad, two are kept.

Here `kept` is the [..., quads, 2] indices of those within their quads, the lesser first. A last
quad that is short is filled with zeros.
"""

import torch
import torch.nn.functional as F

from sprat.formats.bits import pack_bits, unpack_bits

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def quads_of(rows: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(F.pad(rows, (0, -rows.shape[-1] % 4)), -1, (-1, 4))


def top_two(scores: torch.Tensor) -> torch.Tensor:
    """From [..., 4] floats. Of equals, the earlier is kept."""
    first = scores.argmax(-1, keepdim=True)
    second = scores.scatter(-1, first, -torch.inf).argmax(-1, keepdim=True)
    second = second.where(second != first, 1)  # The rest were all minus infinity.
    return torch.cat([first.minimum(second), first.maximum(second)], -1)


def is_two_of_four(rows: torch.Tensor) -> bool:
    return all(bool((quads_of(slab != 0).sum(-1) <= 2).all()) for slab in rows.split(256))


def gather_kept(rows: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """From [N, K] of any type to [N, 2 * quads]."""
    bits = rows.view(_SAME_SIZE[rows.itemsize])  # Torch cannot gather FP8.
    return quads_of(bits).gather(-1, kept).flatten(1).view(rows.dtype)


def scatter_kept(values: torch.Tensor, kept: torch.Tensor, columns: int) -> torch.Tensor:
    """The reverse, with zeros between."""
    bits = torch.unflatten(values.view(_SAME_SIZE[values.itemsize]), 1, (-1, 2))
    quads = bits.new_zeros((*kept.shape[:-1], 4)).scatter_(-1, kept, bits)
    return quads.flatten(1)[:, :columns].view(values.dtype)


def pack_positions(kept: torch.Tensor) -> torch.Tensor:
    """Two bits an index. An odd quad out is followed by one that keeps its first two."""
    indices = kept.flatten(1).to(torch.uint8)
    if kept.shape[1] % 2:
        indices = F.pad(F.pad(indices, (0, 1)), (0, 1), value=1)
    return pack_bits(indices, 2)


def unpack_positions(positions: torch.Tensor, quads: int) -> torch.Tensor:
    return torch.unflatten(unpack_bits(positions, 2, 2 * quads), 1, (-1, 2)).long()


def check_positions(positions: torch.Tensor, name: str) -> None:
    for shift in (0, 4):
        if ((positions >> shift & 3) >= (positions >> shift + 2 & 3)).any():
            raise ValueError(f"{name} holds a quad whose first index is not below its second")
