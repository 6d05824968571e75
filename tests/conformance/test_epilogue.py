"""The fused activations."""

import itertools

import pytest
import torch

import sprat
from sprat.formats.activations import ACTIVATIONS
from sprat.formats.gating import Gating
from sprat.formats.reference import reference_linear
from support import ROUNDING, float_layer, integer_input, make_case, run_poisoned
from targets import EMULATED

each_activation = pytest.mark.parametrize("activation", list(filter(None, ACTIVATIONS)))


def assert_rounded_once(y, exact):
    torch.testing.assert_close(y.to(exact.dtype), exact, rtol=ROUNDING[y.dtype] + 2**-18, atol=4e-7)


def test_after_the_scales_and_the_bias_and_before_rounding(target, format):
    usual = [(37, 2048, 3), (256, 128, 70), (130, 1024, 300)]
    sizes = target.size(usual, emulated=[(37, 512, 3), (40, 128, 35)])
    for (n, k, m), activation in itertools.product(sizes, filter(None, ACTIVATIONS)):
        case = make_case(target, format, n, k, activation=activation, exact=True)
        x = integer_input(target, m, k)
        # In fp64, because torch's own fp32 gelu is coarser than ours on some processors.
        before = reference_linear(x, case.stored, case.layer.bias).double()
        assert_rounded_once(run_poisoned(case.layer, x), ACTIVATIONS[activation](before))


@pytest.mark.backends("cpu", "cuda", "sm90a", "rocm", *EMULATED)
def test_a_gate_takes_pairs_of_channels(target, format):
    gatings = [Gating("silu"), Gating("silu", limit=0.75)]  # SwiGLU has a path of its own.
    for n, k, m in target.size([(74, 2048, 3), (256, 128, 70), (260, 512, 300)], [(74, 512, 3)]):
        case, x = make_case(target, format, n, k, exact=True), integer_input(target, m, k)
        for bias, gating in itertools.product((case.layer.bias, None), gatings):
            activation, gate = gating.numbers()
            y = case.layer._multiply(x, bias, activation, gate=gate)
            assert_rounded_once(y, gating(reference_linear(x, case.stored, bias).double()))


@each_activation
def test_over_the_whole_range(target, activation):
    """The bias feeds it, since that is kept in fp32."""
    sizes = torch.cat([torch.linspace(0, 12, 4001), torch.logspace(-30, 2.4, 300)])
    inputs = torch.cat(
        [sizes, -sizes, -torch.logspace(2, 38, 50), torch.tensor([torch.inf, torch.nan])]
    )
    plain = float_layer(torch.zeros(len(inputs), 8), inputs).to(target.device)
    layer = sprat.Linear.from_linear(plain, activation=activation)
    y = layer(integer_input(target, 8)).cpu()
    assert_rounded_once(y[:-2], ACTIVATIONS[activation](inputs[:-2].double()))
    assert y[-2] == torch.inf and y[-1].isnan()


@each_activation
def test_gradients_pass_through(backend, activation):
    layer = make_case(backend, "w4a16", 40, 200, activation=activation, exact=True).layer
    x, grad = integer_input(backend, 6, 200).requires_grad_(), integer_input(backend, 6, 40)
    inputs = (x, layer.requires_grad_().bias)
    plain = ACTIVATIONS[activation](torch.nn.functional.linear(x, layer.dequantize(), layer.bias))
    found, expected = (torch.autograd.grad(y, inputs, grad) for y in (layer(x), plain))
    torch.testing.assert_close(found, expected)
