"""Quantized embeddings, and heads that stay tied to them."""

import copy
import gc
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import transformers

import sprat
from sprat.formats.scheme import Scheme
from sprat.runtime.packing import look_up, pack
from support import logits_of, make_case, tiny_llama
from targets import Target


def tied_llama(**options):
    return sprat.quantize(tiny_llama(tie_word_embeddings=True), **{"embeddings": True} | options)


def is_tied(model):
    return model.lm_head._packed is model.model.embed_tokens._packed


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_it_gives_rows_of_the_weight(shape, dtype):
    layer = sprat.Embedding.from_embedding(torch.nn.Embedding(70, 100), "nf4").half()
    ids = torch.randint(70, (*shape, 2), dtype=dtype)[..., 0]
    torch.testing.assert_close(layer(ids), layer.dequantize()[ids], rtol=0, atol=0)


def test_the_reference_layout_is_looked_up_too(format):
    weight = make_case(Target("cpu", torch.float32), Scheme.of(format), 9, 45).stored
    ids = torch.tensor([8, 0, 3, 9])
    rows = look_up(ids, pack(weight, "reference"), weight.spec, "reference", torch.float32)
    assert torch.equal(rows[:3], weight.dequantize()[ids[:3]]) and rows[3].isnan().all()


@pytest.mark.compile
def test_it_compiles_whole():
    layer, ids = sprat.Embedding.from_embedding(torch.nn.Embedding(9, 40)), torch.tensor([[3, 8]])
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(ids), layer(ids))


def small():
    return sprat.Embedding.from_embedding(torch.nn.Embedding(9, 8))


REFUSALS = {
    "the id 9 is not from 0 to 8": lambda: small()(torch.tensor([0, 9])),
    "the id -1 is not": lambda: small()(torch.tensor([-1])),
    "int32 or int64, not torch.float32": lambda: small()(torch.ones(1)),
    "no max_norm": lambda: sprat.Embedding.from_embedding(torch.nn.Embedding(9, 8, max_norm=1)),
    "cannot be pruned": lambda: tied_llama(format="w4a16-2:4", prune="magnitude"),
    "unknown format 'w1'": lambda: tied_llama(embeddings="w1"),
    "True, False or a format": lambda: tied_llama(embeddings=4),
    "no float embedding": lambda: tied_llama(skip=["embed_tokens"]),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_done_is_named(words):
    with pytest.raises((IndexError, TypeError, ValueError), match=words):
        REFUSALS[words]()


def test_a_bad_table_leaves_the_model_as_it_was():
    model = tiny_llama()
    model.model.embed_tokens.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="embed_tokens: the weight holds NaN"):
        sprat.quantize(model, embeddings=True)
    assert "format=" not in str(model)


def test_a_tie_outlives_copies_moves_and_loads():
    model, other = tied_llama(), tied_llama()
    expected = logits_of(model)
    assert model.num_parameters() == tiny_llama(tie_word_embeddings=True).num_parameters()
    blank = copy.deepcopy(model).to("meta").to_empty(device="cpu")
    for loaded, assign in [(other, False), (blank, True)]:
        loaded.load_state_dict(model.state_dict(), assign=assign)
    assert is_tied(blank) and torch.equal(blank.lm_head.weight, model.lm_head.weight)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), other):
        assert is_tied(twin) and twin.lm_head._packed is not model.lm_head._packed
        assert torch.equal(logits_of(twin), expected)
    other.model.embed_tokens.load_state_dict(tied_llama().model.embed_tokens.state_dict())
    assert is_tied(other) and not torch.equal(other.lm_head.weight, model.lm_head.weight)


def test_a_tied_table_is_saved_once_and_freed_without_the_collector(tmp_path):
    sprat.save(tied_llama(), tmp_path)
    assert not any(
        "lm_head" in k for k in safetensors.torch.load_file(tmp_path / "model.safetensors")
    )
    model = sprat.load(tmp_path)
    gc.collect()
    table = weakref.ref(model.lm_head._packed)
    assert is_tied(model)
    del model.lm_head, model.model.embed_tokens
    assert table() is None


def biased_head(tied):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.PhiConfig(
        vocab_size=256, num_hidden_layers=1, tie_word_embeddings=tied, **sizes
    )
    model = transformers.PhiForCausalLM(config).eval()
    model.lm_head.bias.data.normal_()
    return sprat.quantize(model, embeddings=True, skip=[])


@pytest.mark.parametrize("load", [sprat.load, transformers.AutoModelForCausalLM.from_pretrained])
def test_a_tied_head_with_a_bias_reopens(load, tmp_path):
    sprat.save(model := biased_head(tied=True), tmp_path)
    assert is_tied(again := load(tmp_path))
    assert torch.equal(logits_of(again), logits_of(model))


@pytest.mark.parametrize("layer", ["lm_head", "model.layers.0.mlp.fc1"])
def test_a_layer_with_only_its_bias_left_is_refused(layer, tmp_path):
    sprat.save(biased_head(tied=False), tmp_path)
    tensors = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    kept = {key: t.clone() for key, t in tensors.items() if not key.startswith(f"{layer}.weight")}
    safetensors.torch.save_file(kept, path)
    with pytest.raises(ValueError, match=f"{layer} is quantized, but has no tensors"):
        sprat.load(tmp_path)


def test_a_head_that_is_skipped_or_not_tied_stays_in_float():
    for model in (tied_llama(skip=["lm_head"]), sprat.quantize(tiny_llama(), embeddings=True)):
        assert type(model.lm_head) is torch.nn.Linear
        assert isinstance(model.model.embed_tokens, sprat.Embedding)


def test_the_table_may_follow_the_layers_in_a_format_of_its_own():
    model = sprat.quantize(
        tiny_llama(tie_word_embeddings=True), calibration=[torch.arange(64)[None]]
    )
    sprat.quantize(model, embeddings="w8a16")
    assert is_tied(model) and "format=w8a16" in str(model.model.embed_tokens)
