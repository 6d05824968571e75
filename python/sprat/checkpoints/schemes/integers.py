"""What the integer layouts share: fields packed in words, groups, and their order."""

from dataclasses import replace

import torch

from sprat.checkpoints.schemes.base import Decoded, SavedLayer
from sprat.formats.bits import pack_bits, unpack_bits
from sprat.formats.elements import SCALE_DTYPES
from sprat.formats.regrouping import fitting_group_size, regrouped_columns
from sprat.formats.scheme import Scheme, UnsupportedError
from sprat.formats.spec import CODES, INPUT_ORDER, POSITIONS, SCALES, ZEROS, WeightSpec
from sprat.formats.weight import QuantizedWeight


def group_width(group_size: int, k: int) -> int:
    if group_size < 1 and group_size != -1:
        raise ValueError(f"group_size must be positive, or -1 for a whole row; got {group_size}")
    return k if group_size == -1 else min(group_size, k)


def words_for(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def bytes_of(words: torch.Tensor) -> torch.Tensor:
    """Rows of int32 words, which hold their first field lowest, are streams of bits already."""
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)


def fields_of(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    return unpack_bits(bytes_of(words), bits, count)[:, :count]


def input_order(layer: SavedLayer, part: str, width: int, shuffled: bool) -> torch.Tensor | None:
    """The order that brings each group's inputs together, if they are not so already."""
    k = layer.shape[1]
    if part not in layer.tensors and (not shuffled or width == k):
        return None
    groups, plain = layer.take(part, [torch.int32, torch.int64], [k]), torch.arange(k) // width
    ordered, order = groups.long().sort(stable=True)
    if not torch.equal(ordered, plain):
        raise ValueError(f"{part} does not give {width} inputs to each group from 0 to {plain[-1]}")
    return None if torch.equal(groups.long(), plain) else order.int()


def decoded(
    layer: SavedLayer,
    bits: int,
    width: int,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    order: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
) -> Decoded:
    """From rows of packed unsigned codes, and the [N, G] scales and zeros of their groups."""
    if order is not None and positions is not None:
        raise UnsupportedError("sprat cannot run a 2:4 weight whose groups are reordered")
    if positions is not None and bits < 4:
        raise UnsupportedError(f"sprat has no 2:4 format of {bits} bits")
    zeros = None if zeros is None or (zeros == 1 << bits - 1).all() else zeros
    format = f"w{bits}a16" if positions is None else f"w{bits}a16-2:4"
    scheme = Scheme.of(format, zero_point=zeros is not None)
    n, k = layer.shape
    size = None if width == k else fitting_group_size(scheme, width)
    if scales.dtype not in SCALE_DTYPES:  # Kernels take 16 bits, so whichever type is nearer.
        scales = min(
            map(scales.to, SCALE_DTYPES), key=lambda half: float((half - scales).abs().max())
        )
    spec = WeightSpec.of(replace(scheme, group_size=size), n, k, scales.dtype)
    shape, columns = spec.parts()[CODES].shape, regrouped_columns(spec, width)
    codes = codes[:, : shape[1]] if order is None else _reordered(codes[:, : shape[1]], bits, order)
    parts = {CODES: codes.reshape(shape), POSITIONS: positions, INPUT_ORDER: order}
    parts |= {SCALES: scales[:, columns], ZEROS: None if zeros is None else zeros[:, columns]}
    return Decoded(QuantizedWeight(spec, {name: t for name, t in parts.items() if t is not None}))


def _reordered(codes: torch.Tensor, bits: int, order: torch.Tensor) -> torch.Tensor:
    """Transposed, since whole rows are many times quicker to gather than single codes."""
    if 8 % bits:
        return pack_bits(unpack_bits(codes, bits, len(order)).T.contiguous()[order].T, bits)
    by_input, per_byte = codes.T.contiguous(), 8 // bits
    result = torch.zeros_like(by_input)
    for field in range(per_byte):
        inputs = order[field::per_byte]
        moved = by_input.index_select(0, inputs // per_byte)
        moved >>= (inputs % per_byte * bits).to(torch.uint8)[:, None]
        moved &= (1 << bits) - 1
        moved <<= field * bits
        result[: len(moved)] |= moved
    return result.T.contiguous()
