import pytest
import safetensors.torch
import torch
import transformers

import sprat
from checkpoint_edits import cut, edit_config, edit_tensors, set_config, set_quantization
from sprat.checkpoints.folders import read_json
from sprat.checkpoints.schemes.manifest import CONFIG_KEY, FORMAT_VERSION
from support import TESTS, logits_of, options_of, relative_error, tiny_gpt2, tiny_llama

FIXTURES = TESTS / "models" / "fixtures"


def mixed(model):
    sprat.quantize(model, group_size=32, skip=["mlp", "lm_head"])
    return sprat.quantize(model, group_size=None, zero_point=False)


MODELS = {
    "llama": lambda: sprat.quantize(tiny_llama(attention_bias=True)),
    "tied": lambda: sprat.quantize(tiny_llama(torch.float16, tie_word_embeddings=True)),
    "tied head quantized": lambda: sprat.quantize(tiny_llama(tie_word_embeddings=True), skip=[]),
    "two schemes": lambda: mixed(tiny_llama()),
    "gpt2": lambda: sprat.quantize(tiny_gpt2()),
}


@pytest.fixture
def saved(tmp_path):
    sprat.save(MODELS["llama"](), tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", MODELS)
def test_round_trip(name, tmp_path):
    model = MODELS[name]()
    model.generation_config.max_new_tokens = 3
    sprat.save(model, tmp_path)
    loaded = sprat.load(tmp_path)
    assert type(loaded) is type(model) and not loaded.training
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits_of(loaded), logits_of(model))
    assert loaded.generate(torch.tensor([[5, 6]]), min_new_tokens=3).shape == (1, 5)


def test_every_scheme_and_a_fused_activation_survive(scheme, tmp_path):
    model = tiny_llama(num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = sprat.Linear.from_linear(mlp.up_proj, **options_of(scheme), activation="gelu")
    sprat.save(sprat.quantize(model, **options_of(scheme), calibration=False), tmp_path)
    assert torch.equal(logits_of(sprat.load(tmp_path)), logits_of(model))


def test_conv1d_is_transposed():
    conv = tiny_gpt2().transformer.h[0].mlp.c_fc
    layer, x = sprat.Linear.from_linear(conv), torch.randn(3, 40)
    conv.weight.data = layer.dequantize().T
    torch.testing.assert_close(layer(x), conv(x))
    assert sprat.Linear.from_linear(conv).dequantize().shape == (160, 40)


def test_another_dtype_leaves_the_quantized_weights_alone(saved):
    plain, other = sprat.load(saved), sprat.load(saved, dtype=torch.float16)
    assert logits_of(other).dtype == torch.float16
    first, second = (
        m.model.layers[0].mlp.up_proj.dequantize(torch.float32) for m in (plain, other)
    )
    assert torch.equal(first, second)


def test_saved_on_one_device_and_loaded_on_another(saved, gpu):
    before = (saved / "model.safetensors").read_bytes()
    on_cpu, on_gpu = (sprat.load(saved, device=d, dtype=torch.bfloat16) for d in ("cpu", gpu))
    torch.testing.assert_close(logits_of(on_gpu).cpu(), logits_of(on_cpu), rtol=0, atol=0.01)
    sprat.save(on_gpu, saved)
    torch.testing.assert_close(
        safetensors.torch.load_file(saved / "model.safetensors"),
        safetensors.torch.load(before),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("version-*")), ids=lambda path: path.name)
@pytest.mark.parametrize("loader", ["sprat.load", "from_pretrained"])
def test_what_each_release_saved_still_opens(loader, folder):
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    x, logits = expected.pop("x"), expected.pop("logits")
    model = sprat.load(folder, dtype=torch.float32)
    if loader == "from_pretrained":
        model = type(model).from_pretrained(folder, dtype=torch.float32)
    layers = {name: model.get_submodule(name) for name in expected}
    outputs = {name: layer(x[:, : layer.in_features]) for name, layer in layers.items()}
    torch.testing.assert_close(outputs, expected)
    # Another processor's attention may tip a few inputs to the next code.
    assert relative_error(logits_of(model), logits) < 0.01


def test_every_version_and_format_has_a_fixture():
    manifests = [read_json(path)[CONFIG_KEY] for path in FIXTURES.glob("version-*/config.json")]
    assert {m["format_version"] for m in manifests} == {*range(1, FORMAT_VERSION + 1)}
    assert {s["format"] for m in manifests for s in m["schemes"]} == {*sprat.formats()}


def test_a_loaded_model_does_not_depend_on_its_files(saved):
    model = sprat.load(saved)
    expected, path = logits_of(model), saved / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(logits_of(model), expected)


def edit_scheme(**changes):
    return edit_config(lambda config: config["quantization_config"]["schemes"][0].update(changes))


UP = "model.layers.1.mlp.up_proj"
DAMAGE = {
    "model.safetensors is damaged": cut("model.safetensors"),
    "config.json is not valid JSON": cut("config.json"),
    "not a quantized model": edit_config(lambda config: config.pop("quantization_config")),
    "no architecture 'Nothing'": set_config(architectures=["Nothing"]),
    "lists no architectures": set_config(architectures="LlamaForCausalLM"),
    "transformers raised .*hidden_size": set_config(hidden_size="48"),
    "transformers raised .*field 'pad_token_id'": set_config(pad_token_id="0"),
    "transformers knows no hidden_act named 'SILU'": set_config(hidden_act="SILU"),
    "claims num_hidden_layers = 1000000000": set_config(num_hidden_layers=10**9),
    "claims num_labels": set_config(num_labels=10**10),
    "claims .* weights, the most in model.embed_tokens": set_config(vocab_size=10**13),
    "lacks tensor model.layers.2": set_config(num_hidden_layers=3),
    "format version 99.*upgrade sprat": set_quantization(format_version=99),
    "cannot read quant_method 'hqq'": set_quantization(quant_method="hqq"),
    "schemes in config.json are malformed": set_quantization(schemes=[{"layers": ["a"]}]),
    "unknown format 'w3'": edit_scheme(format="w3"),
    "layer model.nowhere": edit_scheme(layers=["model.nowhere"]),
    "weight_scale must be .* of shape": edit_scheme(group_size=32),
    f"layer {UP}: weight_scale must be given": edit_tensors(lambda t: t.pop(f"{UP}.weight_scale")),
    "unexpected tensor extra": edit_tensors(lambda t: t.update(extra=torch.ones(1))),
    r"model.norm.weight must be of shape \[48\], but is \[3\]": edit_tensors(
        lambda t: t.update({"model.norm.weight": torch.ones(3)})
    ),
    f"(?s){UP}.*holds NaN": edit_tensors(lambda t: t[f"{UP}.weight_scale"].fill_(torch.nan)),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_named(saved, words):
    DAMAGE[words](saved)
    with pytest.raises(ValueError, match=words):
        sprat.load(saved)


def test_a_config_cannot_claim_absurd_buffers(tmp_path):
    config = transformers.GPTJConfig(vocab_size=64, n_embd=32, n_layer=1, n_head=2, rotary_dim=8)
    sprat.save(sprat.quantize(transformers.GPTJForCausalLM(config)), tmp_path)
    sprat.load(tmp_path)
    set_config(n_positions=10**11)(tmp_path)
    with pytest.raises(ValueError, match="claims .* the most in .*embed_positions"):
        sprat.load(tmp_path)


def test_missing_files_are_named_and_pickles_never_opened(saved):
    with pytest.raises(FileNotFoundError, match="there is no folder .*nowhere"):
        sprat.load(saved / "nowhere")
    (saved / "model.safetensors").rename(saved / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="no model.safetensors, .* never opens pickles"):
        sprat.load(saved)
    (saved / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match="it has no config.json"):
        sprat.load(saved)


def test_a_config_saved_on_windows_loads(saved):
    expected, path = logits_of(sprat.load(saved)), saved / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(logits_of(sprat.load(saved)), expected)


def test_only_transformers_models_are_saved(tmp_path):
    with pytest.raises(TypeError, match="save state_dict"):
        sprat.save(torch.nn.Sequential(), tmp_path)
