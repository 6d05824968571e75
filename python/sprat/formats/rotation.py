"""A block Hadamard rotation, which spreads a few large inputs over their neighbours.

Inputs and weights are rotated alike, so their product stays the same.
"""

import math

import torch

from sprat.formats.elements import Element
from sprat.formats.scheme import Scheme

WIDTHS = (16, 64)  # Squares, so that every float type holds the matrix exactly.


def quantizer_rotates(scheme: Scheme) -> bool:
    """Whether the format's input quantizer can rotate on its way. Experts have no other way."""
    return bool(scheme.input_element) or scheme.input_block_scale in (Element.E8M0, Element.E4M3)


def default_signs(k: int, device: torch.device) -> torch.Tensor:
    """Without them, a block whose inputs share a mean would put all of it in one."""
    width = 64 if k % 64 == 0 else 16
    squares = torch.arange(width, device=device) ** 2 % 67  # Quadratic residues look random.
    return (1 - 2 * (squares % 2)).to(torch.int8)


def matrix_of(signs: torch.Tensor) -> torch.Tensor:
    """Sylvester's, made orthogonal, with a sign for each row."""
    indices = torch.arange(len(signs), device=signs.device)
    common = indices[:, None] & indices
    for shift in (4, 2, 1):
        common = common ^ common >> shift
    return (signs[:, None] * (1 - 2 * (common & 1))).float() / math.isqrt(len(signs))


def rotated(x: torch.Tensor, signs: torch.Tensor | None) -> torch.Tensor:
    return x if signs is None else times_blocks(x, matrix_of(signs))


def rotated_in_order(x: torch.Tensor, signs: torch.Tensor | None) -> torch.Tensor:
    """With the bits that the kernels give."""
    return x if signs is None else times_blocks_in_order(x, matrix_of(signs))


def times_blocks(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Along the last dimension. A short last block is left as it is."""
    width, k = len(matrix), x.shape[-1]
    if k % width:
        whole, rest = x.split([k - k % width, k % width], -1)
        return torch.cat([times_blocks(whole, matrix), rest], -1)
    dtype = torch.float32 if x.is_cpu else x.dtype  # Few CPUs are quick in the others.
    blocks = torch.unflatten(x.to(dtype), -1, (k // width, width))
    if torch._C._is_any_autocast_enabled() and not x.is_meta:
        with torch.autocast(x.device.type, enabled=False):
            return (blocks @ matrix.to(dtype)).flatten(-2).to(x.dtype)
    return (blocks @ matrix.to(dtype)).flatten(-2).to(x.dtype)


def times_blocks_in_order(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """By butterflies, since a GEMM adds in an order that depends on the batch."""
    width, k = len(matrix), x.shape[-1]
    whole, rest = x.split([k - k % width, k % width], -1)
    blocks = torch.unflatten(whole.float(), -1, (k // width, width)) * matrix[:, 0].float()
    for _ in range(width.bit_length() - 1):
        even, odd = blocks[..., ::2], blocks[..., 1::2]
        blocks = torch.cat([even + odd, even - odd], -1)
    return torch.cat([blocks.flatten(-2).to(x.dtype), rest], -1)
