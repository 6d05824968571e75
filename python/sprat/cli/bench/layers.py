"""Times the linear layers of transformer blocks."""

import contextlib
import sys
from dataclasses import dataclass

import torch
from torch import nn
from tqdm.auto import tqdm

import sprat
from sprat.cli.bench.setting import Contender, Setting
from sprat.cli.bench.timing import time_layer

Shape = tuple[int, int]  # Outputs, inputs.

# qkv, o, gate_up and down.
BLOCKS: dict[str, list[Shape]] = {
    "llama-8b": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "llama-70b": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
    "qwen2.5-7b": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
}


@dataclass(frozen=True)
class Timing:
    block: str
    kernel: str
    tokens: int
    microseconds: float
    by_layer: list[float]


def by_kernel(timings: list[Timing]) -> dict[str, list[Timing]]:
    rows: dict[str, list[Timing]] = {}
    for timing in timings:
        rows.setdefault(timing.kernel, []).append(timing)
    return rows


@torch.inference_mode()
def time_block(
    block: str, shapes: list[Shape], tokens: list[int], kernels: list[Contender], setting: Setting
) -> list[Timing]:
    times: dict[str, list[list[float]]] = {kernel.name: [] for kernel in kernels}
    for n, k in tqdm(shapes, desc=block, unit="layer", leave=False, disable=None):
        linear = nn.Linear(k, n, bias=False, device=setting.device, dtype=setting.dtype)
        linear.weight.normal_(std=k**-0.5)
        x = torch.randn(max(tokens), k, device=setting.device, dtype=setting.dtype)
        for kernel in kernels:
            if kernel.name not in times:
                continue
            try:
                times[kernel.name].append(_time_kernel(kernel, linear, x, tokens, setting))
            except Exception as error:
                if kernel.backend or kernel is kernels[0]:
                    raise
                print(f"{kernel.name} is left out: it fails on {n}x{k}: {error}", file=sys.stderr)
                del times[kernel.name]
    return [
        Timing(block, name, m, sum(by_layer), list(by_layer))
        for name, layers in times.items()
        for m, by_layer in zip(tokens, zip(*layers, strict=True), strict=True)
    ]


def _time_kernel(
    kernel: Contender, linear: nn.Linear, x: torch.Tensor, tokens: list[int], setting: Setting
) -> list[float]:
    with sprat.use_backend(kernel.backend) if kernel.backend else contextlib.nullcontext():
        copies = kernel.copies_of(linear)
        return [time_layer(copies, x[:m], kernel.prepare, setting.is_interleaved) for m in tokens]
