"""The other direction: from a weight to compressed-tensors' parts and settings, exactly."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from sprat.checkpoints.schemes.floats import E4M3, FP8_BLOCK
from sprat.formats import sparsity
from sprat.formats.bits import pack_bits, unpack_bits
from sprat.formats.codes import unscaled_values
from sprat.formats.elements import Element
from sprat.formats.regrouping import regrouped_columns
from sprat.formats.scheme import Scheme, UnsupportedError
from sprat.formats.spec import (
    CHANNEL_SCALES,
    CODES,
    INPUT_ORDER,
    INPUT_ROTATION,
    INPUT_SCALE,
    POSITIONS,
    SCALES,
    ZEROS,
)
from sprat.formats.weight import QuantizedWeight

_SMALLEST_GROUP = 32
_BLOCK_SCALES = {Element.E8M0: "torch.uint8", Element.E4M3: "torch.float8_e4m3fn"}


class Compressed(NamedTuple):
    parts: dict[str, torch.Tensor]
    group: dict[str, Any]  # Its config group, less the targets.


def compressed(weight: QuantizedWeight, dtype: torch.dtype, zero_points: bool = True) -> Compressed:
    """Pruned weights are written as zeros. Without `zero_points`, codes take them in, and widen."""
    scheme = weight.spec.scheme
    if INPUT_ORDER in weight.tensors:
        raise UnsupportedError("compressed-tensors no longer holds groups that are reordered")
    if INPUT_ROTATION in weight.tensors:
        raise UnsupportedError("it rotates its inputs; quantize with rotate=False")
    if scheme.element.is_integral:
        layout, parts, numbers = _integers(weight, zero_points)
    elif scheme.element in (Element.E4M3, Element.E2M1) and scheme.input_element != Element.E5M2:
        layout, parts, numbers = _floats(weight)
    else:
        raise UnsupportedError(f"compressed-tensors has no form of {scheme}")
    if dtype == torch.float32 and scheme.has_half_scales:  # Readers decode in the scales' type.
        parts[SCALES] = parts[SCALES].float()
    inputs = _input_settings(weight)
    if (scale := weight.tensors.get(INPUT_SCALE)) is not None:
        is_nvfp4 = scheme.block_scale == Element.E4M3
        parts |= {"input_global_scale": 1 / scale} if is_nvfp4 else {"input_scale": scale.clone()}
    numbers = {"symmetric": True, "dynamic": False} | numbers
    return Compressed(parts, {"format": layout, "weights": numbers, "input_activations": inputs})


def _numbers(element: Element) -> dict[str, Any]:
    return {"type": "int" if element.is_integral else "float", "num_bits": element.bits}


def _input_settings(weight: QuantizedWeight) -> dict[str, Any] | None:
    scheme, is_fixed = weight.spec.scheme, INPUT_SCALE in weight.tensors
    if not (element := scheme.variants[0].activation.element):
        return None
    settings = _numbers(element) | {"symmetric": True, "dynamic": not is_fixed}
    if not scheme.input_block_scale:
        return settings | {"strategy": "tensor" if is_fixed else "token"}
    if scheme.input_block_scale == Element.E4M3 and not is_fixed:
        raise UnsupportedError("compressed-tensors' NVFP4 inputs need a fixed scale; use nvfp4a16")
    if weight.spec.in_features % weight.spec.group_width:
        raise UnsupportedError(
            f"compressed-tensors needs whole blocks of {scheme.group_size} inputs"
        )
    return settings | _blocks(scheme) | ({"dynamic": "local"} if is_fixed else {})


def _blocks(scheme: Scheme) -> dict[str, Any]:
    strategy = "tensor_group" if scheme.block_scale == Element.E4M3 else "group"
    settings = {"strategy": strategy, "group_size": scheme.group_size}
    return settings | (
        {"scale_dtype": _BLOCK_SCALES[scheme.block_scale]} if scheme.block_scale else {}
    )


def _dense_codes(weight: QuantizedWeight, zeros: torch.Tensor | int) -> torch.Tensor:
    """[N, K], with `zeros` where the weight was pruned."""
    spec = weight.spec
    codes = unpack_bits(weight.tensors[CODES].flatten(1), spec.scheme.element.bits, spec.row_codes)
    if not spec.scheme.is_sparse:
        return codes
    kept = sparsity.unpack_positions(weight.tensors[POSITIONS], spec.row_codes // 2)
    is_kept = sparsity.scatter_kept(torch.ones_like(codes), kept, spec.in_features).bool()
    return sparsity.scatter_kept(codes, kept, spec.in_features).where(is_kept, zeros)


def _whole_groups(weight: QuantizedWeight) -> tuple[dict[str, Any], torch.Tensor]:
    """Settings with no short last group, and the weight's group for each of theirs."""
    spec, k = weight.spec, weight.spec.in_features
    if spec.groups == 1 and k != spec.scheme.group_size:
        return {"strategy": "channel"}, torch.zeros(1, dtype=torch.long)
    if (size := math.gcd(spec.group_width, k)) < _SMALLEST_GROUP:
        raise UnsupportedError(f"compressed-tensors needs whole groups, and {k} inputs make none")
    smaller = replace(spec, scheme=replace(spec.scheme, group_size=size))
    return {"strategy": "group", "group_size": size}, regrouped_columns(smaller, spec.group_width)


def _integers(weight: QuantizedWeight, zero_points: bool) -> tuple[str, Any, dict[str, Any]]:
    spec, scheme, tensors = weight.spec, weight.spec.scheme, weight.tensors
    numbers, bits = _numbers(scheme.element), scheme.element.bits
    if scheme.has_channel_scales:  # Two levels make int8 weights.
        numbers |= {"strategy": "channel", "num_bits": 8 if scheme.is_two_level else bits}
        parts = {"weight": unscaled_values(spec, tensors).char(), SCALES: tensors[CHANNEL_SCALES]}
        return "int-quantized", parts, numbers
    groups, columns = _whole_groups(weight)
    each_input = torch.arange(spec.in_features) // spec.group_width
    zeros = tensors[ZEROS][:, each_input] if scheme.zero_point else 1 << bits - 1
    codes, parts = _dense_codes(weight, zeros), {SCALES: tensors[SCALES][:, columns]}
    if scheme.input_element:
        return (
            "int-quantized",
            parts | {"weight": (codes - zeros).view(torch.int8)},
            numbers | groups,
        )
    if scheme.zero_point and not zero_points:
        if bits == 8:
            raise UnsupportedError(
                "transformers reads no zero points of experts; give zero_point=False"
            )
        codes, bits = codes - zeros + 128, 8
    elif scheme.zero_point:
        parts[ZEROS] = _words(tensors[ZEROS][:, columns].T, bits).T
    parts |= {"weight_packed": _words(codes, bits), "weight_shape": torch.tensor(weight.shape)}
    return (
        "pack-quantized",
        parts,
        numbers | groups | {"num_bits": bits, "symmetric": ZEROS not in parts},
    )


def _words(fields: torch.Tensor, bits: int) -> torch.Tensor:
    stream = pack_bits(fields, bits)
    words = F.pad(stream, (0, -stream.shape[1] % 4)).flatten().view(torch.int32)
    return words.view(len(stream), -1)


def _floats(weight: QuantizedWeight) -> tuple[str, Any, dict[str, Any]]:
    scheme, tensors, numbers = (
        weight.spec.scheme,
        weight.tensors,
        _numbers(weight.spec.scheme.element),
    )
    is_fp8 = scheme.element == Element.E4M3
    parts = (
        {"weight": _dense_codes(weight, 0).view(E4M3)}
        if is_fp8
        else {"weight_packed": tensors[CODES]}
    )
    if not scheme.group_size:
        return (
            "float-quantized",
            parts | {SCALES: tensors[CHANNEL_SCALES]},
            numbers | {"strategy": "channel"},
        )
    scales = tensors[SCALES]
    if not scheme.block_scale:
        firsts = scales[::FP8_BLOCK]
        if firsts.repeat_interleave(FP8_BLOCK, 0)[: len(scales)].equal(scales):
            block = {"strategy": "block", "block_structure": [FP8_BLOCK, scheme.group_size]}
            return "float-quantized", parts | {SCALES: firsts}, numbers | block
        groups, columns = _whole_groups(weight)
        return "float-quantized", parts | {SCALES: scales[:, columns]}, numbers | groups
    if weight.spec.in_features % scheme.group_size:
        raise UnsupportedError(
            f"compressed-tensors needs whole blocks of {scheme.group_size} inputs"
        )
    if scheme.block_scale == Element.E8M0:
        layout = "mxfp8-quantized" if is_fp8 else "mxfp4-pack-quantized"
        return layout, parts | {SCALES: scales}, numbers | _blocks(scheme)
    if len(overall := tensors[CHANNEL_SCALES].unique()) > 1:
        raise UnsupportedError(
            "compressed-tensors has one NVFP4 scale for a weight, and this has several"
        )
    parts |= {SCALES: scales.view(E4M3), "weight_global_scale": 1 / overall.where(overall != 0, 1)}
    return "nvfp4-pack-quantized", parts, numbers | _blocks(scheme)
