"""Refuses numbers that a format cannot hold, and tensors that no quantizer could have written."""

import math
from collections.abc import Mapping

import torch

from sprat.formats.bits import unpack_bits
from sprat.formats.elements import FLOAT_DTYPES, FP8, TOKEN_DTYPES, Element
from sprat.formats.narrow import decode_e8m0
from sprat.formats.rotation import WIDTHS, quantizer_rotates
from sprat.formats.scheme import Scheme
from sprat.formats.sparsity import check_positions, is_two_of_four
from sprat.formats.spec import (
    CHANNEL_SCALES,
    CODES,
    INPUT_ORDER,
    INPUT_ROTATION,
    INPUT_SCALE,
    POSITIONS,
    SCALES,
    ZEROS,
    Part,
    WeightSpec,
)

# Far above any real weight. It lets kernels move a power of two between scales and sums.
SCALE_LIMIT = 2.0**26
SMALLEST_SCALE = 2.0**-126  # Of activations, which are multiplied by its reciprocal.


def largest_size(values: torch.Tensor) -> torch.Tensor:
    """In fp32, and without a temporary as large as `values`."""
    return torch.stack(values.detach().aminmax()).abs().max().float()


def check_float_weight(weight: torch.Tensor, scheme: Scheme) -> None:
    """A weight that passes has scales that pass, since they are smaller than it."""
    if not weight.is_meta:
        largest = largest_size(weight)
        _check_magnitudes(largest, "the weight")
        if scheme.element == Element.FP16:
            _check_magnitudes(largest.half(), "the weight, as fp16,")


def check_pruning(weight: torch.Tensor | None, scheme: Scheme, prune: str | None) -> None:
    """For a weight that is not calibrated. Pruning it does such harm that it must be asked for."""
    if prune not in (None, "magnitude"):
        raise ValueError(f"prune must be 'magnitude' or None; got {prune!r}")
    if prune and not scheme.is_sparse:
        raise ValueError(f"{scheme.format} is dense, so it cannot be pruned; the 2:4 formats can")
    if prune or not scheme.is_sparse or weight is None or weight.is_meta:
        return
    if not is_two_of_four(weight.flatten(0, -2)):
        raise ValueError(
            "the weight is not 2:4. Give sprat.quantize some calibration batches, or ask for "
            'prune="magnitude", which ruins most models'
        )


def check_parts(
    spec: WeightSpec, tensors: Mapping[str, torch.Tensor], experts: tuple[int, ...]
) -> None:
    """Names, types and shapes. `experts` is the leading axis, if there is one."""
    parts = spec.parts()
    if INPUT_ORDER in tensors and spec.scheme.has_half_scales:
        parts[INPUT_ORDER] = Part((spec.in_features,), torch.int32)
    if INPUT_SCALE in tensors and spec.scheme.has_token_scales:
        if experts:
            raise ValueError(f"{INPUT_SCALE} was given, but experts scale each token by itself")
        parts[INPUT_SCALE] = Part((1,), torch.float32)
    if INPUT_ROTATION in tensors:
        if INPUT_ORDER in tensors:
            raise ValueError(f"{INPUT_ROTATION} cannot be given with an input order")
        if (width := tensors[INPUT_ROTATION].numel() // math.prod(experts)) not in WIDTHS:
            raise ValueError(f"{INPUT_ROTATION} must have one of {WIDTHS} signs; got {width}")
        parts[INPUT_ROTATION] = Part((width,), torch.int8)
    if absent := [name for name in parts if name not in tensors]:
        raise ValueError(f"{', '.join(absent)} must be given for {spec.scheme}")
    for name, tensor in tensors.items():
        if name not in parts:  # Without it, the codes would mean otherwise.
            raise ValueError(f"{name} was given, but {spec.scheme} has none")
        shape, dtype = [*experts, *parts[name].shape], parts[name].dtype
        if (list(tensor.shape), tensor.dtype) != (shape, dtype):
            raise ValueError(
                f"{name} must be {dtype} of shape {shape}, but is {tensor.dtype} of shape "
                f"{list(tensor.shape)}"
            )
        if tensor.device != tensors[CODES].device:
            raise ValueError(f"{name} and {CODES} are on different devices")


def check_experts_rotation(spec: WeightSpec, tensors: Mapping[str, torch.Tensor]) -> None:
    if (signs := tensors.get(INPUT_ROTATION)) is None:
        return
    if not quantizer_rotates(spec.scheme):
        raise ValueError(f"experts in {spec.scheme.format} take no {INPUT_ROTATION}")
    if not signs.is_meta and (signs != signs[0]).any():
        raise ValueError(f"all experts must have the same {INPUT_ROTATION}")


def check_values(spec: WeightSpec, tensors: Mapping[str, torch.Tensor]) -> None:
    """Of one expert's tensors, which have the right shapes."""
    scheme, bits, k = spec.scheme, spec.scheme.element.bits, spec.in_features
    if bits == 16:
        codes = unpack_bits(tensors[CODES].flatten(1), bits, spec.row_codes)
        _check_magnitudes(codes.view(FLOAT_DTYPES[scheme.element]), CODES)
    if scheme.group_scale in FLOAT_DTYPES:
        _check_magnitudes(tensors[SCALES], SCALES)
    if scheme.has_channel_scales:
        _check_magnitudes(tensors[CHANNEL_SCALES], CHANNEL_SCALES)
    if scheme.block_scale == Element.E8M0:
        _check_magnitudes(decode_e8m0(tensors[SCALES].max()), SCALES)
    if scheme.block_scale == Element.E4M3 and int(tensors[SCALES].max()) >= 0x7F:
        raise ValueError(f"{SCALES} holds an E4M3 scale that is negative or NaN")
    if scheme.is_sparse:
        check_positions(tensors[POSITIONS], POSITIONS)
    if scheme.zero_point and int(tensors[ZEROS].max()) >= 1 << bits:
        raise ValueError(f"{ZEROS} holds values that do not fit in {bits} bits")
    if scheme.is_two_level and int(tensors[SCALES].min()) == -128:
        raise ValueError(f"{SCALES} holds -128, which would take a weight out of int8")
    if scheme.element in FP8:
        top = (tensors[CODES] & 0x7F).max().view(TOKEN_DTYPES[scheme.element])
        _check_magnitudes(top.float(), CODES)
    if INPUT_ORDER in tensors and tensors[INPUT_ORDER].sort().values.tolist() != [*range(k)]:
        raise ValueError(f"{INPUT_ORDER} must hold each of 0 to {k - 1} once")
    if INPUT_ROTATION in tensors and (tensors[INPUT_ROTATION].abs() != 1).any():
        raise ValueError(f"{INPUT_ROTATION} must hold only 1 and -1")
    if INPUT_SCALE in tensors and not SMALLEST_SCALE <= float(tensors[INPUT_SCALE]) < SCALE_LIMIT:
        raise ValueError(
            f"{INPUT_SCALE} must be in [2^-126, 2^26); got {float(tensors[INPUT_SCALE]):.3g}"
        )


def _check_magnitudes(values: torch.Tensor, name: str) -> None:
    largest = float(largest_size(values))
    if not math.isfinite(largest):
        raise ValueError(f"{name} holds NaN or infinity")
    if largest >= SCALE_LIMIT:
        raise ValueError(f"{name} holds {largest:.3g}, and the limit is 2^26")
