"""Large batches on the cores, and gradients everywhere, multiply by dequantized slabs."""

import pytest
import torch

from sprat.runtime import slabs
from support import integer_input, make_case, schemes_of


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 128 * 256 * 2)
    monkeypatch.setattr(slabs, "_FEWEST_COLUMNS", 128)


def test_any_window_of_a_weight(target, format):
    for scheme in schemes_of(format, target.size((32, 256, None), emulated=(32,))):
        case = make_case(target, scheme, 300, 408, exact=True)
        layer, whole = case.layer, case.stored.dequantize(target.dtype)
        for row, column, *shape in [(0, 0, 300, 408), (128, 256, 172, 152), (256, 128, 3, 13)]:
            for is_exact in (True, False):
                slab = whole.new_full(shape, torch.nan)
                weight = (layer._packed, slab, target.backend, layer._fields)
                torch.ops.sprat.dequantize(*weight, row, column, is_exact)
                assert torch.equal(slab, whole[row:, column:][: shape[0], : shape[1]]), scheme


@pytest.mark.parametrize("place", [(64, 0), (0, -128), (256, 0), (0, 128)])
def test_a_window_that_is_out_of_place_is_refused(backend, place):
    layer = make_case(backend, "w4a16", 300, 200).layer
    weight = (layer._packed, integer_input(backend, 100, 100), backend.backend, layer._fields)
    with pytest.raises(RuntimeError, match="must lie within the weight"):
        torch.ops.sprat.dequantize(*weight, *place, True)


@pytest.mark.parametrize("bias", [False, True])
def test_products_in_many_slabs(target, small_slabs, bias):
    if bias and target.dtype == torch.bfloat16 and target.device.type == "cpu":
        pytest.skip("only GPUs take slabs with a bias, and Arm's torch rounds before it adds one")
    case = make_case(target, "w4a16", 300, 408, bias=bias, exact=True)
    layer, x = case.layer, integer_input(target, 2, 9, 408)
    y = slabs.linear_in_slabs(x, layer._packed, layer.bias, layer._spec, layer._home)
    assert torch.equal(y, case.expected(x))
    picks = torch.eye(300, device=target.device, dtype=target.dtype)
    weight = slabs.transposed_in_slabs(picks, layer._packed, layer._spec, layer._home)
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
