"""The Hadamard rotation that the input quantizers do on their way."""

import pytest
import torch

import sprat
from expert_cases import RELU_GATE, ExpertsCase, make_experts, random_ids, routing_weights
from sprat.formats.experts import ExpertWeights
from sprat.formats.rotation import rotated_in_order
from sprat.formats.scheme import Scheme
from sprat.formats.spec import INPUT_ROTATION, WeightSpec
from sprat.formats.weight import quantize_weight
from support import VIEWS, integer_input, normal_input, relative_error
from targets import EMULATED


def random_signs(target, width):
    return (2 * torch.randint(2, (width,), device=target.device) - 1).to(torch.int8)


def plain_and_rotated(target, format, k, signs):
    """Each output is one input, so no sum hides a wrong code."""
    picks = torch.eye(k, device=target.device)[:: -(-k // 300)]
    stored = quantize_weight(picks, WeightSpec.of(Scheme.of(format), *picks.shape))
    return [sprat.Linear(w, None, target.dtype) for w in (stored, stored._with_rotation(signs))]


@pytest.mark.formats("w4a4", "w8a8", "fp8", "mxfp4", "nvfp4")
@pytest.mark.parametrize("width", [16, 64])
def test_it_gives_the_bits_of_rotating_first(target, format, width, monkeypatch):
    monkeypatch.setattr("sprat.nn.linear.times_blocks", None)  # Nothing else may do it.
    signs = random_signs(target, width)
    sizes = [(2, 7), (3, 64), (2, 203), (5, 280)]
    for m, k in target.size([*sizes, (1, 8272), (300, 1096)], emulated=sizes):
        plain, turned = plain_and_rotated(target, format, k, signs)
        x = normal_input(target, m, k)
        assert torch.equal(turned(x), plain(rotated_in_order(x, signs)))
    plain, turned = plain_and_rotated(target, format, 200, signs)
    for view in VIEWS.values():
        x = view(lambda *shape: normal_input(target, *shape), 200)
        assert torch.equal(turned(x), plain(rotated_in_order(x, signs)))


def rotated_experts(target, format, hidden, inner):
    stored = make_experts(target, format, 5, hidden, inner).stored
    up = stored.up._with_rotation(random_signs(target, 64))
    down = stored.down._with_rotation(random_signs(target, 16))
    return ExpertsCase.of(ExpertWeights(up, down, *stored.biases), RELU_GATE, target.dtype)


@pytest.mark.backends("cpu", "cuda", "sm90a", "rocm", *EMULATED)
@pytest.mark.formats("w4a4", "mxfp4")
def test_experts_rotate_both_of_their_inputs(target, format):
    case = rotated_experts(target, format, 200, 72)
    for tokens in target.size((1, 90), emulated=(9,)):
        case.check(integer_input(target, tokens, 200), random_ids(target, tokens, 5, 2))


@pytest.mark.native
@pytest.mark.formats("w8a8")
def test_gradients_pass_back_through_experts_rotations(backend, format):
    up, down = (torch.randn(3, *shape, device=backend.device) / 8 for shape in ((64, 64), (64, 64)))
    x, ids = normal_input(backend, 9, 64).requires_grad_(), random_ids(backend, 9, 3, 2)
    weights, gradients = routing_weights(ids), []
    for rotate in (False, True):
        layer = sprat.Experts.from_weights(up, down, format, rotate=rotate)
        assert (INPUT_ROTATION in layer.down_proj.state_dict()) == rotate
        gradients += torch.autograd.grad(layer(x, ids, weights).sum(), x)
    assert relative_error(*gradients) < 0.04


@pytest.mark.native
@pytest.mark.formats("w4a16")
def test_the_operator_refuses_a_rotation_that_it_would_ignore(backend, format):
    signs = random_signs(backend, 16)
    layer, _ = plain_and_rotated(backend, format, 32, signs)
    call = (normal_input(backend, 1, 32), layer._packed, None, backend.backend, layer._fields, 0)
    with pytest.raises(RuntimeError, match="rotated only while they are quantized"):
        torch.ops.sprat.linear(*call, signs=signs)
