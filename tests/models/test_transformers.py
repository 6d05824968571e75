import pytest
import torch
import transformers

import sprat
from checkpoint_edits import edit_tensors, set_quantization
from support import logits_of, options_of, relative_error, run_python, tiny_gpt2, tiny_llama

CAUSAL = transformers.AutoModelForCausalLM
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
UP = "model.layers.1.mlp.up_proj"

MODELS = {
    "llama": tiny_llama,
    "tied llama": lambda: tiny_llama(torch.float16, tie_word_embeddings=True),
    "qwen2": lambda: CAUSAL.from_config(transformers.Qwen2Config(**SIZES, **HEADS)),
    "qwen3": lambda: CAUSAL.from_config(transformers.Qwen3Config(**SIZES, **HEADS, head_dim=8)),
    "gpt2": tiny_gpt2,
    "neox": lambda: CAUSAL.from_config(transformers.GPTNeoXConfig(**SIZES, num_attention_heads=4)),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, num_attention_heads=4)
    ),
}


def with_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.02)
    return model.eval()


def assert_alike(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    for parameter in loaded.parameters():  # BLAS sums a mapped, unaligned weight in another order.
        parameter.data = parameter.data.clone()
    assert torch.equal(logits_of(loaded), logits_of(model))


def assert_every_saver_suits_every_loader(model, folder):
    sprat.save(model, folder / "ours")
    model.save_pretrained(folder / "theirs", max_shard_size="10KB")
    for saved in (folder / "ours", folder / "theirs"):
        assert_alike(sprat.load(saved), model)
        assert_alike(type(model).from_pretrained(saved), model)


@pytest.fixture
def floats(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "floats")
    return tmp_path / "floats"


@pytest.fixture
def quantized(tmp_path):
    sprat.save(sprat.quantize(tiny_llama()), tmp_path / "quantized")
    return tmp_path / "quantized"


@pytest.mark.parametrize("skip", [None, []], ids=["head in float", "head quantized"])
@pytest.mark.parametrize("name", MODELS)
def test_quantizing_while_loading_then_saving_and_reloading(name, skip, tmp_path):
    model = with_biases(MODELS[name]())
    model.save_pretrained(tmp_path)
    before, config = logits_of(model), sprat.SpratConfig("w8a16", group_size=32, skip=skip)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config)
    assert_alike(loaded, sprat.quantize(model, "w8a16", group_size=32, skip=skip))
    assert 0 < relative_error(logits_of(loaded), before) < 0.02
    assert config.to_dict()["skip"] == skip
    assert_every_saver_suits_every_loader(loaded, tmp_path / "a")
    assert_every_saver_suits_every_loader(model, tmp_path / "b")


def test_every_format_reloads_in_another_dtype(format, floats, tmp_path):
    config = sprat.SpratConfig(**options_of(format), calibration=False)
    model = CAUSAL.from_pretrained(floats, quantization_config=config)
    model.save_pretrained(tmp_path / "out")
    loaded = CAUSAL.from_pretrained(tmp_path / "out", dtype=torch.float16)
    assert logits_of(loaded).dtype == torch.float16
    states = (m.get_submodule(UP).state_dict() for m in (loaded, model))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_another_head_can_be_put_on(floats, quantized):
    kind = transformers.AutoModelForSequenceClassification
    for model in (
        kind.from_pretrained(quantized),
        kind.from_pretrained(floats, quantization_config=sprat.SpratConfig()),
    ):
        assert isinstance(model.get_submodule(UP), sprat.Linear)
        assert type(model.score) is torch.nn.Linear
    bare, ids = transformers.AutoModel.from_pretrained(quantized), torch.tensor([[1, 2, 3]])
    assert torch.equal(bare(ids)[0], sprat.load(quantized).model(ids)[0])


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_device_maps(device, request, floats, quantized):
    if device == "cpu":
        maps = ["cpu", {"model": "cpu", "lm_head": "cpu"}]
    else:  # Two names for one GPU make transformers dispatch as it does to two.
        gpu = request.getfixturevalue("gpu")
        maps = ["auto", str(gpu), {"model": gpu.index, "lm_head": str(gpu)}]
    for folder, options in [
        (floats, {"quantization_config": sprat.SpratConfig()}),
        (quantized, {}),
    ]:
        expected = logits_of(CAUSAL.from_pretrained(folder, **options))
        for device_map in maps:
            model = CAUSAL.from_pretrained(folder, device_map=device_map, **options)
            assert (sprat.explain(model.get_submodule(UP)).backend == "cpu") == (device == "cpu")
            assert relative_error(logits_of(model), expected) < 0.02


def test_offloading_is_refused(quantized):
    with pytest.raises(ValueError, match="cannot be offloaded.*disk"):
        CAUSAL.from_pretrained(quantized, device_map={"model": "cpu", "lm_head": "disk"})


@pytest.mark.compile
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_generation_with_a_compiled_static_cache(device, request, quantized):
    on_cpu = device == "cpu"
    device = device if on_cpu else request.getfixturevalue("gpu")
    dtype = torch.float32 if on_cpu else torch.float16
    model = CAUSAL.from_pretrained(quantized, device_map=device, dtype=dtype)
    settings = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    prompt = torch.tensor([[5, 6, 7]], device=device)
    expected = model.generate(prompt, **settings)
    compiling = transformers.CompileConfig(fullgraph=True)
    if on_cpu:
        compiling = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        compiling._compile_all_devices = True
    torch._dynamo.utils.counters.clear()
    result = model.generate(
        prompt, cache_implementation="static", compile_config=compiling, **settings
    )
    assert torch.equal(result, expected)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 1


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (set_quantization(format_version=99), "upgrade sprat"),
        (edit_tensors(lambda t: t.pop(f"{UP}.weight_scale")), f"{UP}: weight_scale must be given"),
        (edit_tensors(lambda t: t[f"{UP}.weight_scale"].fill_(torch.nan)), f"{UP}.*holds NaN"),
        (
            edit_tensors(lambda t: t.update({"model.norm.weight": torch.ones(1)})),
            "norm.weight must",
        ),
    ],
)
def test_damage_is_named(quantized, edit, words):
    edit(quantized)
    with pytest.raises(ValueError, match=words):
        CAUSAL.from_pretrained(quantized)


def test_what_cannot_be_quantized_is_named(floats):
    with pytest.raises(ValueError, match="unknown format 'w3'"):
        sprat.SpratConfig("w3")
    with pytest.raises(ValueError, match="cannot quantize model.layers.0.*not 2:4"):
        CAUSAL.from_pretrained(floats, quantization_config=sprat.SpratConfig("fp8-2:4"))
    edit_tensors(lambda tensors: tensors[f"{UP}.weight"].fill_(torch.inf))(floats)
    with pytest.raises(ValueError, match=f"cannot quantize {UP}: .*infinity"):
        CAUSAL.from_pretrained(floats, quantization_config=sprat.SpratConfig())


ALONE_THEN_WITH_SPRAT = """
import sys, transformers
for folder in sys.argv[1:]:
    try:
        transformers.AutoModelForCausalLM.from_pretrained(folder)
        sys.exit(f"{folder} was loaded without sprat")
    except RuntimeError:
        pass
import sprat
print(transformers.AutoModelForCausalLM.from_pretrained(folder))
"""
SPRAT_FIRST = """
import sys, sprat
assert "transformers" not in sys.modules
import transformers
print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]))
"""


@pytest.mark.subprocess
def test_loading_fails_until_sprat_is_imported(tmp_path):
    for number, format in enumerate(sprat.formats()):
        model = sprat.quantize(tiny_llama(), **options_of(format), calibration=False)
        model.save_pretrained(tmp_path / str(number))
    assert "format=" in run_python("-c", ALONE_THEN_WITH_SPRAT, *tmp_path.iterdir()).stdout


@pytest.mark.subprocess
def test_sprat_may_be_imported_first(quantized):
    assert "format=w4a16" in run_python("-c", SPRAT_FIRST, quantized).stdout
