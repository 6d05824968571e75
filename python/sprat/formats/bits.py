"""Rows of codes as little-endian streams of bits: the first code is in the first byte's lowest."""

import math

import torch
import torch.nn.functional as F


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """From [N, K] uint8 codes, or int16 ones of 16 bits, to [N, ceil(K * bits / 8)] bytes."""
    if bits == 16:
        return codes.contiguous().view(torch.uint8)
    return _regroup(codes, bits, 8, -(-codes.shape[1] * bits // 8))


def unpack_bits(packed: torch.Tensor, bits: int, columns: int) -> torch.Tensor:
    if bits == 16:
        return packed.clone(memory_format=torch.contiguous_format).view(torch.int16)
    return _regroup(packed, 8, bits, columns)


def _regroup(fields: torch.Tensor, old_bits: int, new_bits: int, columns: int) -> torch.Tensor:
    if old_bits == new_bits:
        return fields
    period = math.lcm(old_bits, new_bits)
    count = period // old_bits
    old = F.pad(fields, (0, -fields.shape[1] % count)).unflatten(1, (-1, count))
    new = []
    for first in range(0, period, new_bits):
        field = old[..., first // old_bits] >> first % old_bits
        for index in range(first // old_bits + 1, (first + new_bits - 1) // old_bits + 1):
            field |= old[..., index] << index * old_bits - first
        new.append(field & (1 << new_bits) - 1)
    return torch.stack(new, dim=-1).flatten(1)[:, :columns]
