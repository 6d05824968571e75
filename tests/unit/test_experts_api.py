import pytest
import torch
import torch.nn.functional as F

import sprat
from support import relative_error

UP, DOWN = (
    torch.linspace(-9, 9, 3 * 48 * 40).sin().view(3, 48, 40),
    torch.ones(3, 40, 24).triu() / 8,
)
X, IDS = torch.linspace(0, 50, 200).cos().view(5, 40), torch.tensor([[0, 2], [1, 0]] * 3)[:5]
WEIGHTS = torch.linspace(0.1, 1, 10).view(5, 2)


def gpt_oss(gate, up):
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    return (up + 1) * gate * (1.702 * gate).sigmoid()


@pytest.mark.parametrize(
    ("options", "between"),
    [
        ({}, lambda gate, up: F.silu(gate) * up),
        ({"activation": "gelu"}, lambda gate, up: F.gelu(gate) * up),
        ({"activation": "gelu_tanh"}, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        ({"limit": 7, "alpha": 1.702, "up_offset": 1}, gpt_oss),
    ],
)
def test_from_weights_takes_gates_first(options, between):
    biases = {"gate_up_bias": torch.randn(3, 48), "down_bias": torch.randn(3, 40)}
    up, down = (sprat.QuantizedWeight.from_float(w, "w8a16") for w in (UP, DOWN))
    before = torch.einsum("th,tknh->tkn", X, up.dequantize()[IDS]) + biases["gate_up_bias"][IDS]
    y = torch.einsum("tki,tkhi->tkh", between(*before.chunk(2, -1)), down.dequantize()[IDS])
    expected = ((y + biases["down_bias"][IDS]) * WEIGHTS[..., None]).sum(1)
    for weights in ((UP, DOWN, "w8a16"), (up, down)):
        layer = sprat.Experts.from_weights(*weights, **biases, **options)
        assert relative_error(layer(X, IDS, WEIGHTS), expected) < 1e-6


def test_experts_with_no_gate():
    layer = sprat.Experts.from_weights(UP[:, :24], DOWN, "w8a16", activation="relu2")
    hidden = torch.einsum("th,tknh->tkn", X, UP[IDS, :24]).relu().square()
    expected = torch.einsum("tki,tkhi,tk->th", hidden, DOWN[IDS], WEIGHTS)
    assert relative_error(layer(X, IDS, WEIGHTS), expected) < 0.01


def make(*weights, **options):
    return sprat.Experts.from_weights(*weights or (UP, DOWN), **options)


REFUSALS = {
    r"must be \[E, 2I, H\].*got \[3, 48, 40\] and \[3, 24, 40\]": lambda: make(UP, DOWN.mT),
    r"must be \[E, 2I, H\].*got \[48, 40\]": lambda: make(UP[0], DOWN[0]),
    "from 1 to 1024 experts; got 1025": lambda: make(
        torch.ones(1025, 2, 1), torch.ones(1025, 1, 1)
    ),
    "from 1 to 1024 experts; got 0": lambda: make(UP[:0], DOWN[:0]),
    "must be tensors": lambda: make(UP.tolist(), DOWN),
    "NaN or infinity": lambda: make(UP / 0, DOWN),
    r"must be floats of shape \[3, 48\]": lambda: make(gate_up_bias=torch.ones(48)),
    "activation must be": lambda: make(activation="swish"),
    "limit must be positive": lambda: make(limit=0),
    "alpha is for silu": lambda: make(activation="gelu", alpha=2),
    "no gate take no limit": lambda: make(UP[:, :24], DOWN, limit=1),
    "not 2:4": lambda: make(UP, DOWN, "w4a16-2:4"),
    "expert_ids must be int32 or int64": lambda: make()(X, IDS.float(), WEIGHTS),
    "expert_weights must be float": lambda: make()(X, IDS, IDS),
    r"must be \[..., 40\].*got \[5, 39\]": lambda: make()(X[:, 1:], IDS, WEIGHTS),
    r"got \[5, 40\], \[5, 2\] and \[5, 1\]": lambda: make()(X, IDS, WEIGHTS[:, :1]),
    r"got \[5, 40\], \[4, 2\]": lambda: make()(X, IDS[1:], WEIGHTS[1:]),
    r"\[5, 0\] and \[5, 0\]": lambda: make()(X, IDS[:, :0], WEIGHTS[:, :0]),
    "different devices": lambda: make()(X, IDS.to("meta"), WEIGHTS),
    "no forward-mode": lambda: torch.func.jvp(lambda x: make()(x, IDS, WEIGHTS), (X,), (X,)),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_bad_input_is_named(words):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        REFUSALS[words]()


def test_the_sources_are_not_shared():
    bias = torch.ones(3, 40)
    layer = make(down_bias=bias)
    before = layer(X, IDS, WEIGHTS)
    bias.zero_()
    assert torch.equal(layer(X, IDS, WEIGHTS), before)


def test_an_exported_layer_and_one_on_the_meta_device():
    layer = make()
    exported = torch.export.export(layer, (X, IDS, WEIGHTS)).module()
    assert torch.equal(exported(X, IDS, WEIGHTS), layer(X, IDS, WEIGHTS))
    assert layer.to("meta")(*(t.to("meta") for t in (X, IDS, WEIGHTS))).shape == X.shape
