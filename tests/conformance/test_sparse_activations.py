"""Activations that are sparsified to 2:4, and their product with a dense weight."""

import itertools

import pytest
import torch

import sprat
from plans import schedule_problems
from sprat import ops
from sprat.formats.activations import ACTIVATIONS
from sprat.formats.scheme import Scheme
from support import ROUNDING, VIEWS, integer_input, normal_input

pytestmark = pytest.mark.formats("fp8-2:4")
FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def check_pruning(x, *arguments, **options):
    found = ops.sparsify_activations(x, *arguments, **options).dequantize()
    with sprat.use_backend("reference"):
        expected = ops.sparsify_activations(x, *arguments, **options).dequantize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def dense_weight(target, n, k, element="e4m3"):
    scales = 2.0 ** torch.randint(-6, -3, (n, 1), device=target.device)
    return integer_input(target, n, k).to(FP8_DTYPES[element]), scales


def check_product(x, weight, element="e4m3", **options):
    y = ops.sparse_linear(ops.sparsify_activations(x, element), *weight, **options)
    with sprat.use_backend("reference"):
        exact = ops.sparse_linear(ops.sparsify_activations(x.float(), element), *weight, **options)
    assert y.is_contiguous() and y.dtype == x.dtype
    torch.testing.assert_close(y.float(), exact, rtol=ROUNDING[x.dtype] + 2**-18, atol=2e-6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, -7, 3.5, 0, 1.75, 1.75, 0, 0]),
        ({"by": "value"}, [0.875, 0, 3.5, 0, 1.75, 1.75, 0, 0]),
        ({"relu2": True}, [0.875**2, 0, 3.5**2, 0, 1.75**2, 1.75**2, 0, 0]),
    ],
)
def test_what_is_kept(target, options, expected):
    x = torch.tensor([0.875, -7, 3.5, 0, 1.75, 1.75, -1.75, 1.75]).to(target.device, target.dtype)
    found = ops.sparsify_activations(x, **options).dequantize()
    torch.testing.assert_close(found.cpu(), torch.tensor(expected))


@pytest.mark.parametrize("element", FP8_DTYPES)
def test_pruning_gives_the_references_bits(target, element):
    for relu2 in (False, True):
        for by in ("magnitude", "value"):
            options = {"element": element, "by": by, "relu2": relu2}
            for m, k in [(1, 1), (3, 7), (2, 64), (5, 250), (3, 28672), (300, 1032)]:
                check_pruning(normal_input(target, m, k), **options)
            every_tie = torch.tensor(list(itertools.product([-2, -1, 0, 1, 2], repeat=4)))
            check_pruning(every_tie.view(25, 100).to(target.device, target.dtype), **options)
            x = normal_input(target, 5, 200)
            x[0], x[1, 7], x[2, 0], x[3, 199] = 0, torch.nan, torch.inf, -torch.inf
            check_pruning(x, **options)


def test_views(target):
    for view in VIEWS:
        x = VIEWS[view](lambda *shape: integer_input(target, *shape), 200)
        check_pruning(x)
        check_product(x, dense_weight(target, 72, 200))


@pytest.mark.parametrize(
    ("element", "weight_element"), list(itertools.product(FP8_DTYPES, repeat=2))
)
def test_products_with_a_bias_and_an_activation(target, element, weight_element):
    sizes = [(1, 1, 1), (3, 37, 2048), (129, 8, 77), (70, 300, 576)]
    sizes.append(target.size((257, 1001, 1024), (130, 67, 300)))
    for (m, n, k), activation in zip(sizes, ACTIVATIONS, strict=True):
        weight = (*dense_weight(target, n, k, weight_element), integer_input(target, n))
        check_product(integer_input(target, m, k), weight, element, activation=activation)


def test_every_tile_and_schedule_transposed(gpu_backend):
    for n, m, k in schedule_problems(Scheme.of("fp8-2:4")):
        weight = (*dense_weight(gpu_backend, n, k), integer_input(gpu_backend, n))
        check_product(integer_input(gpu_backend, m, k), weight)


def test_a_cuda_graph_replays_on_new_inputs(gpu_backend):
    x, weight = integer_input(gpu_backend, 70, 512), dense_weight(gpu_backend, 256, 512)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.sparse_linear(ops.sparsify_activations(x), *weight)
    x.copy_(integer_input(gpu_backend, 70, 512))
    graph.replay()
    assert torch.equal(y, ops.sparse_linear(ops.sparsify_activations(x), *weight))


@pytest.mark.native
@pytest.mark.compile
def test_compiles_whole(backend):
    torch.compiler.reset()
    weight = dense_weight(backend, 40, 200)

    def down(x):
        return ops.sparse_linear(ops.sparsify_activations(x, relu2=True), *weight)

    compiled = torch.compile(down, fullgraph=True)
    for m in (2, 7, 300):
        x = normal_input(backend, m, 200)
        assert torch.equal(compiled(x), down(x))


def test_wrong_arguments_are_named(backend):
    x = ops.sparsify_activations(normal_input(backend, 3, 64))
    weight, scales = dense_weight(backend, 8, 64)
    for arguments, words in [
        ((weight.half(), scales), "weight must be torch.float8_e4m3fn or"),
        ((weight[:, :60], scales), r"of shape \[8, 64\]"),
        ((weight, scales.flatten()), r"weight_scales must be torch.float32 of shape \[8, 1\]"),
        ((weight, scales, scales), r"bias must be .* of shape \[8\]"),
    ]:
        with pytest.raises(ValueError, match=words):
            ops.sparse_linear(x, *arguments)
    with pytest.raises(TypeError, match="weight must be a tensor; got Linear"):
        ops.sparse_linear(x, torch.nn.Linear(64, 8), scales)
    with pytest.raises(ValueError, match="by must be 'magnitude' or 'value'"):
        ops.sparsify_activations(scales, by="size")
    with pytest.raises(ValueError, match="element must be 'e4m3' or 'e5m2'"):
        ops.sparsify_activations(scales, "int8")
