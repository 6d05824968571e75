"""What the integer layouts share: fields packed in words, groups, and their order."""

from dataclasses import replace

import torch

from sprat.checkpoints.reader import SavedLayer
from sprat.checkpoints.tensors import LayerTensors
from sprat.formats.bits import unpack_bits
from sprat.formats.elements import SCALE_DTYPES
from sprat.formats.regrouping import fitting_group_size, regrouped_columns
from sprat.formats.scheme import Scheme
from sprat.formats.stored import CODES, POSITIONS, SCALES, ZEROS, StoredWeight, WeightSpec


def checked_bits(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError(f"sprat runs integer weights of 4 and 8 bits, not {bits}")
    return bits


def group_width(group_size: int, layer: LayerTensors) -> int:
    if group_size < 1 and group_size != -1:
        raise ValueError(f"group_size must be positive, or -1 for a whole row; got {group_size}")
    return layer.in_features if group_size == -1 else min(group_size, layer.in_features)


def words_for(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def bytes_of(words: torch.Tensor) -> torch.Tensor:
    """Rows of int32 words, which hold their first field lowest, are streams of bits already."""
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)


def fields_of(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    return unpack_bits(bytes_of(words), bits, count)[:, :count]


def input_order(layer: LayerTensors, part: str, width: int) -> torch.Tensor | None:
    """The order that brings each group's inputs together, if they are not so already."""
    if not layer.has(part):
        return None
    k = layer.in_features
    groups, plain = layer.read(part, [torch.int32, torch.int64], [k]), torch.arange(k) // width
    if groups.min() < 0 or groups.max() > plain[-1]:
        raise ValueError(
            f"{part} runs from {int(groups.min())} to {int(groups.max())}, but the groups are "
            f"0 to {int(plain[-1])}"
        )
    ordered, order = groups.long().sort(stable=True)
    if not torch.equal(ordered, plain):
        raise ValueError(f"{part} does not give each group {width} inputs")
    return None if torch.equal(groups.long(), plain) else order.int()


def integer_layer(
    layer: LayerTensors,
    bits: int,
    width: int,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    order: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
) -> SavedLayer:
    """From rows of packed unsigned codes, and the [N, G] scales and zeros of their groups."""
    n, k = layer.out_features, layer.in_features
    if zeros is not None and bool((zeros == 1 << bits - 1).all()):
        zeros = None
    if order is not None and positions is not None:
        raise ValueError("sprat cannot run a 2:4 weight whose groups are reordered")
    format = f"w{bits}a16" if positions is None else f"w{bits}a16-2:4"
    scheme = Scheme.of(format, zero_point=zeros is not None)
    size = None if width == k else fitting_group_size(scheme, width)
    scales = _as_halves(scales)
    spec = WeightSpec.of(replace(scheme, group_size=size), n, k, scales.dtype)
    shape = spec.parts()[CODES].shape
    codes = codes[:, : shape[1]]
    if order is not None:
        codes = _reordered(codes, bits, order)
    columns = regrouped_columns(spec, width)
    tensors = {CODES: codes.reshape(shape), SCALES: scales[:, columns]}
    if zeros is not None:
        tensors[ZEROS] = zeros[:, columns]
    if positions is not None:
        tensors[POSITIONS] = positions
    return SavedLayer(StoredWeight(spec, tensors), order)


def _reordered(codes: torch.Tensor, bits: int, order: torch.Tensor) -> torch.Tensor:
    """Transposed, since whole rows are many times quicker to gather than single codes."""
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


def _as_halves(scales: torch.Tensor) -> torch.Tensor:
    """Kernels take 16-bit scales, so those of an fp32 model go to whichever type is nearer."""
    if scales.dtype in SCALE_DTYPES:
        return scales
    choices = (scales.to(dtype) for dtype in SCALE_DTYPES)
    return min(choices, key=lambda halves: float((halves - scales).abs().max()))
