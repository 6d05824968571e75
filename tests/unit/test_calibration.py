import copy
import functools
import weakref

import pytest
import torch
from torch import nn

import sprat
from sprat.calibration.hessians import Hessian
from sprat.calibration.solver import calibrated_weight
from sprat.calibration.stages import Stage, Survey
from sprat.formats.scheme import Scheme
from sprat.formats.spec import WeightSpec
from sprat.formats.weight import quantize_weight
from support import tiny_llama


def correlated_inputs(k, tokens=1024):
    return torch.randn(tokens, k) * torch.logspace(0, -1.5, k) @ torch.randn(k, k)


def token_batches():
    return list(torch.randint(64, (4, 16, 32)))


def quantized_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, sprat.Linear)}


def test_calibration_lowers_the_error_of_the_outputs(scheme):
    weight, x = torch.randn(24, 150), correlated_inputs(150)
    spec = WeightSpec.of(scheme, 24, 150)
    results = (
        calibrated_weight(weight, Hessian(x.T @ x, len(x)), spec),
        quantize_weight(weight, spec),
    )
    results[0].check()
    calibrated, plain = ((x @ (w.dequantize() - weight).T).norm() for w in results)
    assert calibrated < 0.8 * plain


def test_uncorrelated_inputs_leave_nothing_to_gain(format):
    weight, spec = torch.randn(8, 256), WeightSpec.of(Scheme.of(format), 8, 256)
    if spec.scheme.is_sparse:
        weight = quantize_weight(weight, spec).dequantize() * (1 + torch.rand(8, 256) / 8)
    for hessian in (torch.rand(256).diag(), torch.zeros(256, 256)):
        found = calibrated_weight(weight, Hessian(hessian, 1024), spec).dequantize()
        assert torch.equal(found, quantize_weight(weight, spec).dequantize())


def test_a_weight_that_is_2_4_keeps_its_zeros():
    weight, x = torch.randn(16, 30) * (torch.arange(30) % 3 == 0), correlated_inputs(30)
    stored = calibrated_weight(
        weight, Hessian(x.T @ x, len(x)), WeightSpec.of(Scheme.of("w4a16-2:4"), 16, 30)
    )
    assert not stored.dequantize()[weight == 0].any()


@pytest.mark.parametrize("name", ["w4a16", "w4a16-2:4"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_stays_closer_to_its_outputs(request, name, device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    original = tiny_llama(dtype).to(request.getfixturevalue("gpu") if device == "cuda" else device)
    calibrated = sprat.quantize(copy.deepcopy(original), name, calibration=token_batches())
    plain = sprat.quantize(
        copy.deepcopy(original), name, prune="magnitude" if ":" in name else None
    )
    # In fp32, or the rounding of activations would hide that of the weights.
    unseen = token_batches()[0]
    exact, *found = (
        m.to("cpu", torch.float32)(unseen).logits for m in (original, calibrated, plain)
    )
    errors = [(logits - exact).norm() for logits in found]
    assert len(quantized_layers(calibrated)) == 14 and errors[0] < 0.9 * errors[1]


def test_blocks_run_alone_and_give_what_the_whole_model_would(monkeypatch):
    chained, batches, runs = tiny_llama(torch.float32), token_batches(), []
    whole = copy.deepcopy(chained)
    chained.register_forward_hook(lambda *_: runs.append(1))
    sprat.quantize(chained, "w4a16", calibration=batches, smooth=False)
    assert len(runs) == len(batches)
    monkeypatch.setattr(Survey, "stages", lambda survey: [Stage(survey._layers, survey._run_model)])
    for block in range(2):  # Each call sees the blocks before it as they have been quantized.
        sprat.quantize(whole, "w4a16", calibration=batches, skip=[f"layers.{1 - block}"])
    torch.testing.assert_close(chained.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_float_weights_are_freed_a_block_at_a_time():
    model, alive = tiny_llama(torch.float32, num_hidden_layers=3), []
    first = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    model.model.layers[2].register_forward_hook(lambda *_: alive.append(first() is not None))
    sprat.quantize(model, calibration=token_batches()[:1])
    assert alive == [True, False]


class Tangled(nn.Module):
    """Its list is no chain, one layer is called by keyword, and one never."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
        self.dropout, self.head, self.spare = nn.Dropout(), nn.Linear(32, 8), nn.Linear(8, 8)

    def forward(self, x, gain=1):
        return self.head(input=self.dropout(sum(branch(x) for branch in self.branches) * gain))


def test_any_model_and_any_kind_of_batch(capsys):
    model, x = Tangled(), correlated_inputs(32)
    plain, original = sprat.quantize(copy.deepcopy(model)).eval(), copy.deepcopy(model).eval()
    batches = (batch for batch in [x[:300], (x[300:600], 2), {"x": x[600:], "gain": 1}])
    with pytest.warns(UserWarning, match="no calibration batch reaches 1 layers, such as spare"):
        sprat.quantize(model, calibration=batches)
    assert all(module.training for module in model.modules()) and len(quantized_layers(model)) == 4
    assert (model.eval()(x) - original(x)).norm() < 0.8 * (plain(x) - original(x)).norm()
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"calibration": True}, TypeError, "calibration must be batches of sample inputs"),
        ({"calibration": []}, ValueError, "calibration has no batches"),
        ({"calibration": ["some text"]}, TypeError, "such as a tokenizer returns"),
        ({"calibration": [torch.ones(2, 32), torch.ones(2, 31)]}, RuntimeError, "shapes"),
        (
            {"calibration": torch.full((2, 32), torch.nan)},
            ValueError,
            "gives branches.0 an input with NaN",
        ),
        (
            {"calibration": torch.ones(2, 32), "format": "fp8-2:4"},
            ValueError,
            "spare, which no calibration batch reaches",
        ),
    ],
)
def test_bad_batches_are_named_and_nothing_is_lost(options, error, words):
    model = Tangled()
    with pytest.raises(error, match=words):
        sprat.quantize(model, **options)
    assert not quantized_layers(model) and model.dropout.training
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("tokens", [1, 8, 32])
def test_a_few_tokens_do_no_harm_on_others(tokens):
    weight, spec = torch.randn(64, 256), WeightSpec.of(Scheme.of("w4a16"), 64, 256)
    x = torch.randn(tokens, 256)  # Uncorrelated, so whatever they suggest is chance.
    results = (
        calibrated_weight(weight, Hessian(x.T @ x, tokens), spec),
        quantize_weight(weight, spec),
    )
    calibrated, plain = ((result.dequantize() - weight).norm() for result in results)
    assert calibrated < 1.02 * plain


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "form", [dict, lambda **batch: tuple(batch.values())], ids=["dict", "tuple"]
)
def test_padding_does_not_count(side, form):
    sequences = [torch.randint(64, (length,)) for length in (30, 7, 0, 19)]
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    batch = form(input_ids=pad(sequences), attention_mask=pad([*map(torch.ones_like, sequences)]))
    padded, bare = copy.deepcopy(model := tiny_llama(torch.float32)), model
    sprat.quantize(padded, calibration=[batch])
    sprat.quantize(bare, calibration=[ids[None] for ids in sequences if len(ids)])
    torch.testing.assert_close(padded.state_dict(), bare.state_dict(), rtol=0, atol=0)


def test_a_padded_batch_that_cannot_be_divided_is_refused():
    batch = {"input_ids": torch.ones(2, 4).long(), "attention_mask": torch.ones(2, 4).tril()}
    with pytest.raises(ValueError, match="its pixel_values cannot be divided"):
        sprat.quantize(tiny_llama(), calibration=[batch | {"pixel_values": torch.ones(5, 3)}])
