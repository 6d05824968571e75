"""Times one layer of experts: all of sprat's, and only the two GEMMs of a peer's."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import sprat
from sprat.cli.bench.humming import humming_layer, humming_name
from sprat.cli.bench.layers import Timing
from sprat.cli.bench.setting import Setting
from sprat.cli.bench.timing import time_eagerly, time_graph
from sprat.formats.elements import dtype_name


class ExpertsShape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


EXPERTS = {
    "qwen3-30b": ExpertsShape(128, 8, 2048, 768),
    "mixtral": ExpertsShape(8, 2, 4096, 14336),
    "gpt-oss-20b": ExpertsShape(32, 4, 2880, 2880),
}
Call = Callable[[], object]
# From tokens and their ids to a call. What it does before it returns is not timed.
Prepare = Callable[[torch.Tensor, torch.Tensor], Call]


@torch.inference_mode()
def time_experts(
    name: str, tokens: list[int], setting: Setting, backends: list[str], with_peers: bool
) -> list[Timing]:
    shape = EXPERTS[name]
    weights = random_weights(shape, setting)
    makers: dict[str, Any] = {f"torch {dtype_name(setting.dtype)}, GEMMs alone": _torch_gemms}
    if with_peers and (humming := humming_name(setting)):
        for layout in ("indexed", "grouped_contiguous"):
            make = functools.partial(humming_gemms, setting, layout)
            makers[f"{humming} {layout}, GEMMs alone"] = make
    timings = []
    for kernel, make in makers.items():
        try:
            timings += _timings(name, kernel, make(weights), tokens, setting)
        except Exception as error:
            print(f"{kernel} is left out: it fails on {name}: {error}", file=sys.stderr)
    layer = sprat.Experts.from_weights(weights[0], weights[1], **setting.options())
    for backend in backends:
        with sprat.use_backend(backend):
            timings += _timings(name, f"sprat {backend}", _whole(layer), tokens, setting)
    return timings


def random_weights(shape: ExpertsShape, setting: Setting) -> list[torch.Tensor]:
    sizes = [(2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)]
    like: dict[str, Any] = {"device": setting.device, "dtype": setting.dtype}
    return [torch.empty(shape.experts, n, k, **like).normal_(std=k**-0.5) for n, k in sizes]


def time_routings(prepare: Prepare, shape: ExpertsShape, tokens: int, setting: Setting) -> float:
    """Microseconds a call. The routings differ, so that few weights are read from a cache."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, shape.hidden, device=setting.device, dtype=setting.dtype)
    scores = torch.rand(16 if tokens <= 512 else 4, tokens, shape.experts, generator=generator)
    calls = [prepare(x, ids) for ids in scores.topk(shape.top_k).indices.to(x.device)]

    def call_all() -> None:
        for call in calls:
            call()

    if x.is_cuda:
        return time_graph(call_all) / len(calls)
    turns = itertools.cycle(calls)
    return time_eagerly(lambda: next(turns)(), x.device)


def _timings(
    name: str, kernel: str, prepare: Prepare, tokens: list[int], setting: Setting
) -> list[Timing]:
    times = [time_routings(prepare, EXPERTS[name], m, setting) for m in tokens]
    return [Timing(name, kernel, m, time, [time]) for m, time in zip(tokens, times, strict=True)]


def _whole(layer: sprat.Experts) -> Prepare:
    return lambda x, ids: functools.partial(layer, x, ids, torch.rand(ids.shape, device=x.device))


def _torch_gemms(weights: Sequence[torch.Tensor]) -> Prepare:
    def prepare(x: torch.Tensor, ids: torch.Tensor) -> Call:
        ends = ids.flatten().bincount(minlength=len(weights[0])).cumsum(0).int()
        inputs = [x.new_empty(ids.numel(), w.shape[2]).normal_() for w in weights]
        pairs = list(zip(inputs, weights, strict=True))
        return lambda: [torch._grouped_mm(rows, weight.mT, ends) for rows, weight in pairs]

    return prepare


def humming_gemms(setting: Setting, layout: str, weights: Sequence[torch.Tensor]) -> Prepare:
    from humming.config import GemmType
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    layers = [humming_layer(setting, weight) for weight in weights]

    def prepare(x: torch.Tensor, ids: torch.Tensor) -> Call:
        calls, kind = [], GemmType(layout)
        inputs = [x.new_empty(ids.numel(), weight.shape[2]).normal_() for weight in weights]
        inputs[0], first_top_k = (x, ids.shape[1]) if layout == "indexed" else (inputs[0], 1)
        for layer, rows, top_k in zip(layers, inputs, (first_top_k, 1), strict=True):
            tuning = get_heuristics_config(layer.humming_config, ids.numel(), gemm_type=kind)
            sort = generate_moe_tensors(ids, len(weights[0]), kind, tuning["block_shape"][0])[1:]
            names = ("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded")
            given = dict(zip(names, sort, strict=True))
            given |= {"compute_config": {"gemm_type": kind.value}, "tuning_config": tuning}
            calls.append(functools.partial(layer, rows, top_k=top_k, **given))
        return lambda: [call() for call in calls]

    return prepare
