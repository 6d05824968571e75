"""Graphs, streams, threads, the compiler, autograd and moves between devices."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.multiprocessing.reductions import StorageWeakRef

import sprat
from sprat.runtime.backends import NATIVE_BACKENDS
from support import integer_input, make_case, run_python

# For what is the same in every format but for its kind of activations.
EACH_KIND = pytest.mark.formats("w4a16", "w8a8", "mxfp4")


def test_cuda_graph_replays_on_new_inputs(gpu_backend, format):
    for m, k in [(1, 4096), (70, 4096), (5, 1001)]:
        for route in ("kernel", "reference"):
            case = make_case(gpu_backend, format, 256, k, exact=True)
            x, graph = integer_input(gpu_backend, m, k), torch.cuda.CUDAGraph()
            case.expected(x)  # cuBLAS cannot start within a capture.
            backend = gpu_backend.backend if route == "kernel" else route
            with sprat.use_backend(backend), torch.cuda.graph(graph):
                y = case.layer(x)
            for _ in range(3):
                x.copy_(integer_input(gpu_backend, m, k))
                graph.replay()
                assert torch.equal(y, case.expected(x))


@pytest.mark.native
@pytest.mark.formats("mxfp8")
def test_running_out_of_memory_raises_torchs_error_and_harms_nothing(backend):
    case = make_case(backend, "mxfp8", 1 << 16, 8, exact=True)
    x = integer_input(backend, 1, 8)
    with pytest.raises(torch.OutOfMemoryError, match=f"out of memory. A tensor of {1 << 46} el"):
        case.layer(x.expand(1 << 30, 8))
    case.check_exact(x)


FIRST_CALL = """
import sys, torch, sprat
layer = sprat.Linear.from_linear(torch.nn.Linear(4096, 256).half().cuda(), sys.argv[2])
x, graph = torch.zeros(3, 4096).half().cuda(), torch.cuda.CUDAGraph()
with sprat.use_backend(sys.argv[1]):
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))
"""


@pytest.mark.subprocess
@pytest.mark.backends(*NATIVE_BACKENDS)
@pytest.mark.formats("w4a16", "mxfp8")
def test_the_first_call_of_a_process_can_be_captured(gpu_backend, format):
    run_python("-c", FIRST_CALL, gpu_backend.backend, format)


def test_a_chain_of_layers_never_reads_early(gpu_backend, format):
    """Kernels may start before the one ahead has ended; each must still see its output."""
    for m in (1, 24, 64, 300):
        cases = [make_case(gpu_backend, format, 1024, 1024) for _ in range(3)]
        model = torch.nn.Sequential(*(case.layer for case in cases))
        x, graph = integer_input(gpu_backend, m, 1024) / 8, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = model(x)
        for _ in range(10):
            expected = x.copy_(integer_input(gpu_backend, m, 1024) / 8)
            for layer in model:
                expected = layer(expected)
                torch.cuda.synchronize()
            graph.replay()
            assert torch.equal(y, expected) and torch.equal(model(x), expected)


@pytest.mark.native
def test_one_layer_on_several_threads_and_streams(backend, format):
    n, k = backend.size((64 if backend.backend == "cpu" else 256, 4096), emulated=(64, 64))
    case = make_case(backend, format, n, k, exact=True)
    inputs = [integer_input(backend, m, k) for m in (1, 2, 33, 34)]
    expected = [case.expected(x).cpu() for x in inputs]

    def work(x):
        stream = torch.cuda.Stream() if x.is_cuda else None
        with sprat.use_backend(backend.backend), torch.cuda.stream(stream):
            return torch.stack([case.layer(x) for _ in range(50)]).cpu()

    with ThreadPoolExecutor(len(inputs)) as pool:
        for outputs, right in zip(pool.map(work, inputs), expected, strict=True):
            assert (outputs == right).all()


@EACH_KIND
def test_tensors_on_a_gpu_that_is_not_current(gpu_backend, format):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case, x = (
        make_case(gpu_backend, format, 256, 4096, exact=True),
        integer_input(gpu_backend, 5, 4096),
    )
    expected, other = case.expected(x), (gpu_backend.device.index + 1) % torch.cuda.device_count()
    y = case.layer.to(other)(x.to(other))
    assert torch.cuda.current_device() == gpu_backend.device.index
    assert torch.equal(y.to(x.device), expected)


@pytest.mark.native
@pytest.mark.compile
@EACH_KIND
def test_compiles_whole_and_not_once_for_each_batch_size(backend, format):
    torch.compiler.reset()
    case, counter = (
        make_case(backend, format, 96, 320, exact=True),
        CompileCounterWithBackend("inductor"),
    )
    compiled = torch.compile(lambda x: case.layer(x + 1).relu(), fullgraph=True, backend=counter)
    for m in (2, 7, 300, 41):
        x = integer_input(backend, m, 320)
        assert torch.equal(compiled(x), case.expected(x + 1).relu())
    assert counter.frame_count == 2  # Once for the first size, and once for any size.


@pytest.mark.native
@pytest.mark.compile
@EACH_KIND
def test_operators_pass_opcheck(backend, format):
    layer, x = make_case(backend, format, 40, 200).layer, integer_input(backend, 2, 3, 200)
    weight, ops = (layer._home, layer._fields), torch.ops.sprat
    plain = (0, None, 0, None, 0, [])
    for operator, arguments in [
        (ops.linear, (x, layer._packed, layer.bias, backend.backend, layer._fields, 0)),
        (ops.routed_linear, (x, layer._packed, layer.bias, *weight, *plain, "reference")),
        (ops.times_weight, (x, layer._packed, *weight, True)),
        (ops.routed_dequantize, (layer._packed, *weight, x.dtype)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@EACH_KIND
def test_autocast(backend, format):
    case, x = make_case(backend, format, 40, 200, exact=True), integer_input(backend, 5, 200)
    with torch.autocast(backend.device.type, torch.float16):
        y = case.layer.float()(x.float())
    torch.testing.assert_close(y, case.expected(x), rtol=0, atol=0)


def test_gradients_reach_the_input_and_the_bias(backend, format):
    layer = make_case(backend, format, 40, 200, exact=True).layer.requires_grad_()
    x, grad = integer_input(backend, 2, 3, 200).requires_grad_(), integer_input(backend, 2, 3, 40)
    plain = torch.nn.functional.linear(x, layer.dequantize(), layer.bias)
    found, expected = (torch.autograd.grad(y, (x, layer.bias), grad) for y in (layer(x), plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_moves_and_copies_keep_the_answers(backend, format):
    case, x = make_case(backend, format, 70, 300, exact=True), integer_input(backend, 5, 300)
    moved = copy.deepcopy(case.layer).cpu().bfloat16().type(torch.float32).to(x.device, x.dtype)
    assert torch.equal(moved(x), case.expected(x))
    with sprat.use_backend("cpu"):
        assert torch.equal(moved.cpu()(x.cpu()), case.expected(x).cpu())


@pytest.mark.native
def test_memory_is_the_formats_bits(backend, format):
    case = make_case(backend, format, 1024, 4096, bias=False)
    held = sum(t.nbytes for t in [*case.layer.buffers(), *case.layer.parameters()])
    extra = held - sum(t.nbytes for t in case.stored.tensors.values())
    # The CUDA layout keeps the largest MX scale of each channel apart.
    assert extra == (4 * 1024 if format[:2] == "mx" and backend.backend in ("cuda", "sm90a") else 0)


@pytest.mark.native
@EACH_KIND
def test_memory_is_freed_with_its_last_reference(backend, format):
    """Tensors cross the stable ABI as handles, each of which must be released."""
    case, x = make_case(backend, format, 40, 200), integer_input(backend, 5, 200)
    unpacked = case.layer.state_dict()
    tensors = [x, case.layer(x), case.layer._packed, *case.stored.tensors.values()]
    storages = [StorageWeakRef(t.untyped_storage()) for t in [*tensors, *unpacked.values()]]
    assert not any(storage.expired() for storage in storages)
    del case, x, unpacked, tensors
    assert all(storage.expired() for storage in storages)


@EACH_KIND
def test_wrong_inputs_are_refused(backend, format):
    layer = make_case(backend, format, 8, 64).layer
    with pytest.raises(RuntimeError, match="last dimension must be 64, not 63"):
        layer(integer_input(backend, 2, 63))
    with pytest.raises(RuntimeError, match="last dimension must be 64"):
        layer(integer_input(backend, 1)[0])
    with pytest.raises(TypeError, match="not torch.float64"):
        layer(integer_input(backend, 2, 64).double())
    if backend.device.type != "cpu":
        with pytest.raises(RuntimeError, match="different devices"):
            layer(integer_input(backend, 2, 64).cpu())
