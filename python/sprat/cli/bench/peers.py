"""Other people's kernels for a format, where they can run here."""

import functools
import importlib.metadata
import importlib.util

import torch
import torch.nn.functional as F
from torch import nn

from sprat.cli.bench.setting import Contender, Setting, copy_count
from sprat.cli.bench.timing import Layer
from sprat.formats.by_token import quantize_activations


def peers(setting: Setting) -> list[Contender]:
    scheme, on_gpu = setting.scheme, setting.device.type == "cuda"
    found = []
    if scheme.format == "w4a16" and setting.dtype == torch.bfloat16 and scheme.group_size:
        found.append(Contender("torch int4", functools.partial(_torch_int4_copies, setting)))
    if scheme.format == "w4a16" and on_gpu and importlib.util.find_spec("humming"):
        name = f"Humming {importlib.metadata.version('humming-kernels')}"
        found.append(Contender(name, functools.partial(_humming_copies, setting)))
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
    from humming.layer import HummingLayer

    def layer() -> Layer:
        config = {
            "dtype": "uint4",
            "group_size": setting.scheme.group_size or 0,
            "has_zero_point": setting.scheme.zero_point,
        }
        n, k = linear.weight.shape
        made = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=setting.dtype)
        made.to(setting.device).load_from_unquantized(linear.weight)
        made.transform()
        return made  # type: ignore[no-any-return]

    return [layer() for _ in range(copy_count(linear, 4))]
