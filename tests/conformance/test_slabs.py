"""Large batches on the cores, and gradients everywhere, multiply by dequantized slabs."""

import pytest
import torch

from sprat.runtime import slabs
from support import integer_input, make_case, schemes_of


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 128 * 256 * 2)
    monkeypatch.setattr(slabs, "_FEWEST_COLUMNS", 128)


def in_slabs(layer, x, height, width, is_transposed, bias=None):
    weight = (layer._packed, bias, layer._home, layer._fields)
    return torch.ops.sprat.multiply_in_slabs(x, *weight, height, width, is_transposed)


def test_slabs_of_any_shape_make_up_the_weight(target, format):
    for scheme in schemes_of(format, target.size((32, 256, None), emulated=(32,))):
        case = make_case(target, scheme, 259, 408, exact=True)
        whole = case.stored.dequantize(target.dtype)
        channels, inputs = (torch.eye(size).to(whole) for size in whole.shape)
        for shape in (whole.shape, (128, 256), (256, 128)):
            assert torch.equal(in_slabs(case.layer, channels, *shape, False), whole), scheme
        assert torch.equal(in_slabs(case.layer, inputs, 128, 128, True), whole.T), scheme


def test_tokens_may_lie_anyhow(backend):
    layer = make_case(backend, "w4a16", 300, 200, exact=True).layer
    picks, whole = torch.eye(303).to(layer.dequantize()), layer.dequantize()
    for x in (picks[3:, 3:], picks[3:, 3:].T, picks[3:, 3:].view(3, 100, 300)):
        assert torch.equal(in_slabs(layer, x, 128, 128, False).view(300, 200), whole)
    assert torch.equal(
        in_slabs(layer, picks[0, :300].expand(2, -1), 128, 128, False), whole[[0, 0]]
    )
    assert in_slabs(layer, picks[:0, :300], 128, 128, False).shape == (0, 200)


@pytest.mark.parametrize("shape", [(64, 200), (300, -128), (0, 200), (384, 200), (300, 130)])
def test_slabs_that_are_out_of_place_are_refused(backend, shape):
    layer = make_case(backend, "w4a16", 300, 200).layer
    with pytest.raises(RuntimeError, match="start at multiples of 128"):
        in_slabs(layer, integer_input(backend, 2, 300), *shape, False)


@pytest.mark.parametrize("bias", [False, True])
def test_products_in_many_slabs(target, small_slabs, bias):
    if bias and target.dtype == torch.bfloat16 and target.device.type == "cpu":
        pytest.skip("only GPUs take slabs with a bias, and Arm's torch rounds before it adds one")
    case = make_case(target, "w4a16", 300, 408, bias=bias, exact=True)
    layer, x = case.layer, integer_input(target, 2, 9, 408)
    y = slabs.linear_in_slabs(x, layer._packed, layer.bias, layer._spec, layer._home)
    assert torch.equal(y, case.expected(x))
    picks = torch.eye(300, device=target.device, dtype=target.dtype)
    weight = slabs.transposed_in_slabs(picks, layer._packed, layer._fields, layer._home)
    assert torch.equal(weight, layer.dequantize())


@pytest.mark.backends("cuda", "rocm")
def test_many_tokens_take_slabs_and_no_whole_copy_of_the_weight(backend):
    n, k, m = 8192, 8192, 1024
    case, x = (
        make_case(backend, "w4a16", n, k, bias=False, exact=True),
        integer_input(backend, m, k),
    )
    expected, grad = case.expected(x), integer_input(backend, m, n)
    for _ in range(2):  # The first gives cuBLAS its workspaces.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = case.layer(x.requires_grad_())
        forward = torch.cuda.max_memory_allocated() - before - y.nbytes
        torch.autograd.grad(y, x, grad)
        backward = torch.cuda.max_memory_allocated() - before - y.nbytes - x.nbytes
        assert torch.equal(y, expected)
        del y
    # Autograd's thread may free the first round's gradient only now.
    assert forward == slabs.SLAB_BYTES and 0 < backward <= slabs.SLAB_BYTES
