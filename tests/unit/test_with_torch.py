"""torch's transforms, exporter and processes."""

import ctypes
import os

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

import sprat
from sprat.runtime.backends import NATIVE_BACKENDS
from support import float_layer, run_python


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def backward_through(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad((f(x) + x[..., :16]).square().sum(), x, create_graph=True)[0], x


def second_derivative(f, x):
    grad, x = backward_through(f, x)
    return torch.autograd.grad(grad.square().sum(), x)[0]


DERIVATIVES = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "dual": dual,
    "grad": lambda f, x: func.grad(lambda x: f(x).square().sum())(x),
    "jacrev": lambda f, x: func.jacrev(f)(x[0]),
    "jacfwd": lambda f, x: func.jacfwd(f)(x[0]),
    "per sample": lambda f, x: func.vmap(func.grad(lambda x: f(x).square().sum()))(x),
    "through vmap": lambda f, x: backward_through(func.vmap(f), x)[0],
    "second": second_derivative,
}


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_are_those_of_the_float_layer(name, activation):
    layer = sprat.Linear.from_linear(nn.Linear(64, 16), activation=activation)
    plain = float_layer(layer.dequantize(), layer.bias)
    plain = nn.Sequential(plain, nn.SiLU() if activation else nn.Identity())
    x = torch.randn(3, 64)
    torch.testing.assert_close(DERIVATIVES[name](layer, x), DERIVATIVES[name](plain, x))


def test_a_transform_keeps_the_kernels_values_and_reaches_the_bias():
    layer, x = sprat.Linear.from_linear(nn.Linear(64, 16), "w4a4"), torch.randn(3, 64)
    assert torch.equal(func.jvp(layer, (x,), (x,))[0], layer(x))
    grad = func.grad(lambda bias: func.functional_call(layer, {"bias": bias}, x).sum())
    assert torch.equal(grad(layer.bias.detach()), torch.full((16,), 3.0))


OPEN_EXPORTED = """
import sys, torch, sprat
x, y, grad = torch.load(sys.argv[2])
result = torch.export.load(sys.argv[1]).module()(x.requires_grad_())
result.sum().backward()
assert torch.equal(result, y) and torch.equal(x.grad, grad)
"""


@pytest.mark.subprocess
@pytest.mark.backends(*NATIVE_BACKENDS)
def test_an_exported_program_runs_and_has_gradients_in_a_new_process(backend, tmp_path):
    model = sprat.quantize(nn.Sequential(nn.Linear(128, 64)).to(backend.device, backend.dtype))
    x = torch.randn(4, 128).to(backend.device, backend.dtype)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    (y := model(x.requires_grad_())).sum().backward()
    torch.save((x.detach(), y.detach(), x.grad), tmp_path / "answers.pt")
    run_python("-c", OPEN_EXPORTED, tmp_path / "model.pt2", tmp_path / "answers.pt")


SPAWN = """
import sys, torch, sprat
def work(rank, model, x, y):
    assert torch.equal(model(x), y)
if __name__ == "__main__":
    layers = (torch.nn.Linear(64, 64, device=sys.argv[1], dtype=torch.half) for _ in range(3))
    model = sprat.quantize(torch.nn.Sequential(*layers))
    x = torch.randn(3, 64, device=sys.argv[1]).half()
    torch.multiprocessing.spawn(work, (model, x, model(x).detach()))
"""


@pytest.mark.subprocess
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_layer_can_be_given_to_a_spawned_process(device, request, tmp_path):
    (tmp_path / "spawn.py").write_text(SPAWN)
    run_python(tmp_path / "spawn.py", request.getfixturevalue("gpu") if device == "gpu" else device)


class HeapInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_int * 7), ("in_use", ctypes.c_uint), ("rest", ctypes.c_int * 2)]


@pytest.mark.native
@pytest.mark.formats("w8a8", "mxfp8")
def test_no_operator_leaks_memory(backend, format):
    """SPRAT_TEST_CALLS sets how many calls of each it makes."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = HeapInfo
    like = {"device": backend.device, "dtype": backend.dtype}
    layer = sprat.Linear.from_linear(nn.Linear(32, 16, **like), format)
    x, used = torch.randn(1, 32, **like), []
    operators = [lambda: layer(x), layer.dequantize, lambda: sprat.Linear(layer.quantized_weight())]
    if format == "w8a8":
        weights = (torch.randn(2, n, 32, **like) for n in (64, 32))
        experts, ids = sprat.Experts.from_weights(*weights, format), x.new_ones(1, 1).int()
        operators += [
            lambda: experts(x, ids, x[:, :1]),
            lambda: sprat.ops.linear(sprat.ops.quantize_activations(x, "int8"), layer),
            lambda: sprat.ops.sparsify_activations(x),
        ]
    calls = int(os.environ.get("SPRAT_TEST_CALLS", 2000))
    for count in (200, calls):
        for _ in range(count):
            for operator in operators:
                operator()
        used.append((mallinfo().in_use, x.is_cuda and torch.cuda.memory_reserved(x.device)))
    assert used[1][0] - used[0][0] < 8 * calls  # One leaked string would take 32 bytes a call.
    assert used[1][1] == used[0][1]
