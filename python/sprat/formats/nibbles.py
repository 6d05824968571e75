"""Four-bit codes, two to a byte along a row, the first in the low nibble."""

import torch
import torch.nn.functional as F


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    codes = F.pad(codes, (0, codes.shape[1] % 2))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def unpack_nibbles(packed: torch.Tensor, columns: int) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)[:, :columns]
