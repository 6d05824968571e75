"""The layers that are timed: ours, and the others that can run here."""

import copy
import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import sprat
from sprat.cli.bench.timing import ROTATION_BYTES, Layer
from sprat.formats.elements import dtype_name


@dataclass(frozen=True)
class Setting:
    format: str
    group_size: int | None
    zero_point: bool
    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True)
class Contender:
    name: str
    # From a float layer to copies that hold at least ROTATION_BYTES of weights between them.
    copies_of: Callable[[nn.Linear], list[Layer]]
    backend: str | None = None


def contenders(setting: Setting, backends: list[str], peers: bool) -> list[Contender]:
    """The float layer comes first: it is what the others are compared with."""
    found = [Contender(f"torch {dtype_name(setting.dtype)}", _float_copies)]
    if peers and setting.dtype == torch.bfloat16 and setting.group_size is not None:
        found.append(Contender("torch int4", functools.partial(_torch_int4_copies, setting)))
    if peers and setting.device.type == "cuda" and importlib.util.find_spec("humming"):
        name = f"Humming {importlib.metadata.version('humming-kernels')}"
        found.append(Contender(name, functools.partial(_humming_copies, setting)))
    ours = functools.partial(_sprat_copies, setting)
    return found + [Contender(f"sprat {backend}", ours, backend) for backend in backends]


def _copy_count(linear: nn.Linear, bits: int) -> int:
    most = 1024  # Tiny layers are bound by the launch, wherever their weights come from.
    return min(-(-ROTATION_BYTES * 8 // (linear.weight.numel() * bits)), most)


def _float_copies(linear: nn.Linear) -> list[Layer]:
    return [copy.deepcopy(linear) for _ in range(_copy_count(linear, 8 * linear.weight.itemsize))]


def _sprat_copies(setting: Setting, linear: nn.Linear) -> list[Layer]:
    layer = sprat.Linear.from_linear(
        linear, setting.format, group_size=setting.group_size, zero_point=setting.zero_point
    )
    return [copy.deepcopy(layer) for _ in range(_copy_count(linear, layer._spec.bits))]


def _torch_int4_copies(setting: Setting, linear: nn.Linear) -> list[Layer]:
    """Random codes: the time does not depend on which they are."""
    (n, k), group, device = linear.weight.shape, setting.group_size, setting.device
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

    return [layer(packed.clone(), groups.clone()) for _ in range(_copy_count(linear, 4))]


def _humming_copies(setting: Setting, linear: nn.Linear) -> list[Layer]:
    from humming.layer import HummingLayer

    def layer() -> Layer:
        config = {
            "dtype": "uint4",
            "group_size": setting.group_size or 0,
            "has_zero_point": setting.zero_point,
        }
        n, k = linear.weight.shape
        made = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=setting.dtype)
        made.to(setting.device).load_from_unquantized(linear.weight)
        made.transform()
        return made  # type: ignore[no-any-return]

    return [layer() for _ in range(_copy_count(linear, 4))]
