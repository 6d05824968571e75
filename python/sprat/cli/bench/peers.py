"""Other people's kernels for a format, where they can run here."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from sprat.cli.bench.humming import humming_layer, humming_name
from sprat.cli.bench.setting import Contender, Setting, copy_count
from sprat.cli.bench.timing import Layer
from sprat.formats.by_token import quantize_activations
from sprat.formats.elements import Element

_BLOCK = 128


def peers(setting: Setting) -> list[Contender]:
    scheme, on_gpu = setting.scheme, setting.device.type == "cuda"
    found = []
    if scheme.format == "w4a16" and setting.dtype == torch.bfloat16 and scheme.group_size:
        found.append(Contender("torch int4", functools.partial(_torch_int4_copies, setting)))
    if name := humming_name(setting):
        found.append(Contender(name, functools.partial(_humming_copies, setting)))
    if scheme.format == "fp8-block" and on_gpu:
        in_blocks = functools.partial(_torch_block_copies, setting)
        found.append(Contender("torch _scaled_mm, GEMM alone", in_blocks, prepare=_input_in_blocks))
    prepare = functools.partial(_eight_bit_input, setting)
    for name in {"w8a8": ["_int_mm"], "fp8": ["_scaled_mm", "_scaled_mm fast"] * on_gpu}.get(
        scheme.format, []
    ):
        copies = functools.partial(_torch_eight_bit_copies, setting, name.endswith("fast"))
        found.append(Contender(f"torch {name}, GEMM alone", copies, prepare=prepare))
    return found


def _eight_bit_input(setting: Setting, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if x.is_cuda and setting.scheme.element.is_integral:
        x = F.pad(x, (0, 0, 0, max(32 - len(x), 0)))  # _int_mm takes no smaller batch there.
    return quantize_activations(x, setting.scheme.input_element)


def _torch_eight_bit_copies(setting: Setting, fast_sums: bool, linear: nn.Linear) -> list[Layer]:
    values, scales = quantize_activations(linear.weight, setting.scheme.element)

    def layer(weight: torch.Tensor) -> Layer:
        if setting.scheme.element.is_integral:
            return lambda x: torch._int_mm(x[0], weight)
        return lambda x: torch._scaled_mm(
            x[0], weight, x[1], scales.T, out_dtype=setting.dtype, use_fast_accum=fast_sums
        )

    return [layer(values.clone().T) for _ in range(copy_count(linear, 8))]


def _input_in_blocks(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    x = F.pad(x, (0, 0, 0, -len(x) % 4))  # cuBLAS takes tokens in fours.
    values, scales = quantize_activations(x.unflatten(1, (-1, _BLOCK)), Element.E4M3)
    return values.flatten(1), scales.squeeze(2).T.contiguous().T


def _torch_block_copies(setting: Setting, linear: nn.Linear) -> list[Layer]:
    values, _ = quantize_activations(linear.weight, Element.E4M3)
    scales = torch.rand([size // _BLOCK for size in values.shape], device=values.device) / 1000

    def layer(weight: torch.Tensor) -> Layer:
        return lambda x: torch._scaled_mm(x[0], weight, x[1], scales.T, out_dtype=setting.dtype)

    return [layer(values.clone().T) for _ in range(copy_count(linear, 8))]


def _torch_int4_copies(setting: Setting, linear: nn.Linear) -> list[Layer]:
    """Random codes: the time does not depend on which they are."""
    (n, k), group, device = linear.weight.shape, setting.scheme.group_size, setting.device
    assert group is not None
    if device.type == "cuda":
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
        packed, multiply = torch._convert_weight_to_int4pack(codes, 8), torch._weight_int4pack_mm
    else:
        codes = torch.randint(16, (n, k), dtype=torch.int32)
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        multiply = torch._weight_int4pack_mm_for_cpu
    groups = torch.rand(k // group, n, 2, dtype=setting.dtype, device=device) / 100

    def layer(packed: torch.Tensor, groups: torch.Tensor) -> Layer:
        return lambda x: multiply(x, packed, group, groups)

    return [layer(packed.clone(), groups.clone()) for _ in range(copy_count(linear, 4))]


def _humming_copies(setting: Setting, linear: nn.Linear) -> list[Layer]:
    count = copy_count(linear, setting.scheme.element.bits)
    return [humming_layer(setting, linear.weight) for _ in range(count)]
