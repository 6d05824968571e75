"""Layers of experts: the routing, both grouped GEMMs, and the sum."""

import copy
import os
import random

import pytest
import torch

import sprat
from expert_cases import RELU_GATE, ExpertsCase, make_experts, random_ids, routing_weights
from sprat.formats.experts import ExpertWeights
from sprat.formats.gating import Gating
from sprat.formats.spec import INPUT_ORDER
from support import VIEWS, integer_input, relative_error
from targets import EMULATED

pytestmark = pytest.mark.backends("cpu", "cuda", "sm90a", "rocm", *EMULATED)
EACH_KIND = pytest.mark.formats("w4a16", "w8a8", "mxfp4", "nvfp4", "fp8-block")

# From the tokens and the experts.
HOSTILE = {
    "all to one expert": lambda t, e: torch.full((t, 2), e - 1),
    "most experts empty": lambda t, e: torch.tensor([0, e // 2]).repeat(t, 1),
    "an id repeated": lambda t, e: torch.randint(e, (t, 1)).repeat(1, 3),
    "some out of range": lambda t, e: torch.randint(-e, 2 * e, (t, 3)),
    "none in range": lambda t, e: torch.tensor([-1, e, 2**32, -(2**32), 2**63 - 1]).repeat(t, 1),
    "more ids than experts": lambda t, e: torch.randint(e, (t, e + 2)),
}


def test_every_format(target, format):
    case = make_experts(target, format, 5, 200, 72)
    for tokens in target.size((1, 7, 90, 700), emulated=(2, 50)):
        case.check(integer_input(target, tokens, 200), random_ids(target, tokens, 5, 2))


@EACH_KIND
@pytest.mark.parametrize("routing", HOSTILE)
def test_hostile_routing(backend, format, routing):
    case = make_experts(backend, format, 6, 136, 40)
    for tokens in backend.size((0, 1, 19, 400), emulated=(0, 19)):
        x, ids = integer_input(backend, tokens, 136), HOSTILE[routing](tokens, 6).to(backend.device)
        # The weight of an id that is no expert's is never used.
        weights = routing_weights(ids).where((ids >= 0) & (ids < 6), torch.nan)
        assert torch.equal(case.check(x, ids, weights), case.layer(x, ids, weights))


@pytest.mark.parametrize("experts", [1, 17, 512, 1024])
def test_any_number_of_experts(backend, experts):
    case = make_experts(backend, "w4a16", experts, 32, 8)
    for tokens in backend.size((1, 150), emulated=(9,)):
        ids = random_ids(backend, tokens, experts, min(experts, 3))
        ids[0, 0] = experts - 1
        case.check(integer_input(backend, tokens, 32), ids)


@pytest.mark.parametrize(
    "gating",
    [
        *map(Gating, ("silu", "gelu", "gelu_tanh", "relu2")),
        Gating("silu", limit=0.75, alpha=1.702, up_offset=1),
        Gating("silu", alpha=1.702),
        Gating("silu", up_offset=1),
        *(Gating(activation, has_gate=False) for activation in ("relu2", "gelu", "silu")),
    ],
    ids=lambda gating: "-".join(map(str, vars(gating).values())),
)
def test_gatings(target, gating):
    case = make_experts(target, "w8a16", 3, 72, 67, gating, bias=gating.limit is not None)
    case.check(integer_input(target, 21, 72), random_ids(target, 21, 3, 2))


@EACH_KIND
def test_views_and_the_types_of_the_routing(target, format):
    case = make_experts(target, format, 4, 200, 24)
    for number, view in enumerate(VIEWS.values()):
        x = view(lambda *shape: integer_input(target, *shape), 200)
        ids = torch.randint(4, (*x.shape[:-1], 4), device=target.device)[..., ::2]
        ids = ids.int() if number % 2 else ids
        weights = routing_weights(ids).to(
            [torch.float32, torch.float16, torch.bfloat16][number % 3]
        )
        rows = (t.reshape(-1, t.shape[-1]).contiguous() for t in (x, ids, weights))
        assert torch.equal(case.layer(x, ids, weights), case.check(*rows).view(x.shape))


def test_nan_stays_with_its_token(target):
    case, ids = make_experts(target, "w4a16", 3, 64, 32), random_ids(target, 9, 3, 2)
    x, weights = integer_input(target, 9, 64), routing_weights(ids)
    clean = case.layer(x, ids, weights)
    x[4, 7] = torch.nan
    y = case.layer(x, ids, weights)
    assert y[4].isnan().all() and torch.equal(y[:4], clean[:4]) and torch.equal(y[5:], clean[5:])


def ordered(case, target):
    def shuffled(weight):
        orders = torch.rand(weight.shape[::2], device=target.device).argsort().int()
        return type(weight)(weight.spec, weight.tensors | {INPUT_ORDER: orders}, weight.experts)

    stored = case.stored
    weights = ExpertWeights(shuffled(stored.up), shuffled(stored.down), *stored.biases)
    return ExpertsCase.of(weights, case.layer._gating, target.dtype)


@EACH_KIND
def test_each_expert_may_take_its_inputs_in_an_order_of_its_own(target, format):
    case = ordered(make_experts(target, format, 4, 200, 136), target)
    case.check(integer_input(target, 11, 200), random_ids(target, 11, 4, 2))


def test_random_layers(backend, format):
    for seed in range(int(os.environ.get("SPRAT_TEST_CASES", backend.size(3, emulated=1)))):
        draw = random.Random(f"{format} {seed}")
        experts, hidden, inner, tokens = (int(2 ** draw.uniform(0, b)) for b in (5, 8.5, 8.5, 7))
        gating = draw.choice([RELU_GATE, Gating("relu", has_gate=False)])
        case = make_experts(backend, format, experts, hidden, inner, gating, draw.random() < 0.5)
        ids = torch.randint(-1, experts + 1, (tokens, draw.randint(1, 5)), device=backend.device)
        case.check(integer_input(backend, tokens, hidden), ids)


def forced(case, backend, plans):
    up, down, layer = case.layer._up, case.layer.down_proj, case.layer
    held = (up._packed, up.bias, None, down._packed, down.bias, backend.backend)
    rest = (up._fields, down._fields, *layer._gating_numbers, layer.num_experts, plans)
    return lambda *routed: torch.ops.sprat.experts(*routed, *held, *rest)


@pytest.mark.backends("cuda", "sm90a")
@pytest.mark.formats("w4a16", "w8a8", "fp8", "fp8-block", "mxfp4a16", "w4a16-2:4")
def test_every_tile_and_plan(backend, format):
    case, ids = make_experts(backend, format, 3, 500, 250), random_ids(backend, 200, 4, 2)
    x, weights = integer_input(backend, 200, 500), routing_weights(ids)
    widest = 256 if backend.backend == "sm90a" else 32 if format == "fp8-block" else 64
    for rows in (size for size in (7, 16, 32, 47, 64, 96, 127, 160, 192, 256) if size <= widest):
        first, tried = case.check(x, ids, weights, forced(case, backend, [rows, 0, 0])), 0
        for gemm in (1, 2):
            with pytest.raises(RuntimeError, match="no plan of that number"):
                for plan in range(1, 100):
                    plans = [rows, plan * (gemm == 1), plan * (gemm == 2)]
                    y = forced(case, backend, plans)(x, ids, weights)
                    # The first GEMM is exact, but the second adds in the plan's order.
                    assert torch.equal(y, first) or (gemm == 2 and relative_error(y, first) < 2**-9)
                    tried += 1
        assert tried >= 2


@pytest.mark.large
@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "inner"), [(128, 8, 2048, 768), (8, 2, 4096, 14336)]
)
@pytest.mark.backends("cuda", "sm90a", "rocm")
def test_real_sizes_give_the_same_bits_every_time(backend, experts, top_k, hidden, inner):
    case = make_experts(backend, "w4a16", experts, hidden, inner)
    for tokens in (1, 64, 3000):
        x, ids = integer_input(backend, tokens, hidden), random_ids(backend, tokens, experts, top_k)
        weights = routing_weights(ids)
        y = case.layer(x, ids, weights)
        assert relative_error(y, case.expected(x, ids, weights)) < 2**-10
        assert all(torch.equal(case.layer(x, ids, weights), y) for _ in range(5))


@EACH_KIND
def test_a_cuda_graph_of_layers_replays_on_new_routings(gpu_backend, format):
    layers = [make_experts(gpu_backend, format, 16, 256, 128).layer for _ in range(3)]
    x, ids = integer_input(gpu_backend, 5, 256), random_ids(gpu_backend, 15, 16, 2).view(3, 5, 2)
    weights = routing_weights(ids[0])

    def chain():
        y = x
        for layer, its_ids in zip(layers, ids, strict=True):
            y = layer(y, its_ids, weights)
            torch.cuda.is_current_stream_capturing() or torch.cuda.synchronize()
        return y

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain()
    for _ in range(20):
        ids.random_(-1, 17)
        graph.replay()
        assert torch.equal(y, chain())


@pytest.mark.native
@pytest.mark.parametrize("has_order", [False, True])
def test_gradients_reach_the_input_the_routing_weights_and_the_biases(backend, has_order):
    case = make_experts(backend, "w4a16", 4, 72, 40, Gating("silu", limit=2.0, up_offset=1))
    case = ordered(case, backend) if has_order else case
    ids = torch.randint(-1, 4, (13, 3), device=backend.device)
    x, weights = integer_input(backend, 13, 72) / 4, routing_weights(ids)
    biases = [case.layer._up.bias, case.layer.down_proj.bias]
    leaves = [t.requires_grad_() for t in (x, weights, *biases)]
    grad = integer_input(backend, 13, 72)
    found = torch.autograd.grad(case.layer(x, ids, weights), leaves, grad)

    held = case.layer._weights()
    up, down = held.up.dequantize()[ids], held.down.dequantize()[ids]
    before = torch.einsum("th,tknh->tkn", x.float(), up) + biases[0][ids]
    y = torch.einsum("tki,tkhi->tkh", case.layer._gating(before), down) + biases[1][ids]
    expected = torch.autograd.grad((y * (weights * (ids >= 0))[..., None]).sum(1), leaves, grad)
    assert all(relative_error(*pair) < 2**-9 for pair in zip(found, expected, strict=True))


@pytest.mark.native
@pytest.mark.parametrize("trains", [False, True])
def test_compiles_whole_and_not_once_for_each_batch_size(backend, trains):
    layer = make_experts(backend, "w4a16", 4, 64, 32).layer
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9, 33):
        x, ids = integer_input(backend, tokens, 64), random_ids(backend, tokens, 4, 2)
        routed = (x.requires_grad_(trains), ids, routing_weights(ids))
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            y, expected = compiled(*routed), layer(*routed)
        assert torch.equal(y, expected)
        if trains:
            assert torch.equal(*(torch.autograd.grad(z.sum(), x)[0] for z in (y, expected)))


@pytest.mark.native
@EACH_KIND
def test_copies_moves_and_state_dicts_keep_the_answers(backend, format):
    case, other = (make_experts(backend, format, 3, 72, 40) for _ in range(2))
    routed = (
        integer_input(backend, 5, 72),
        ids := random_ids(backend, 5, 3, 2),
        routing_weights(ids),
    )
    other.layer.load_state_dict(case.layer.state_dict())
    moved = copy.deepcopy(case.layer).cpu().to(backend.device)
    expected = case.check(*routed)
    assert torch.equal(other.layer(*routed), expected) and torch.equal(moved(*routed), expected)
    assert sprat.explain(moved).backend == backend.backend
    with sprat.use_backend("reference"):
        assert torch.equal(moved(*routed), case.expected(*routed).to(backend.dtype))
