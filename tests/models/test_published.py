"""Whole models with the settings, names and stray tensors that published ones have."""

import json
import time

import pytest
import safetensors
import torch
import transformers

import sprat
from support import relative_error
from tiny_models import output_of, tiny_model
from writers import Weight, packed, write

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "format": "gptq_v2"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}


def gptq(weight):
    return weight.gptq(2)


def compressed(*targets, **more):
    weights = {"num_bits": 4, "group_size": 32, "symmetric": False}
    groups = {target: {"targets": [target], "weights": weights} for target in targets}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | more


def from_pretrained(folder, kind):
    return kind.from_pretrained(folder, quantization_config=sprat.SpratConfig())


def assert_opens_as(model, folder):
    """Both ways, and again once it is saved as sprat's own."""
    loaded = [sprat.load(folder), from_pretrained(folder, type(model))]
    sprat.save(loaded[0], folder / "converted")
    loaded += [sprat.load(folder / "converted"), type(model).from_pretrained(folder / "converted")]
    for other in loaded:
        assert "format=" in str(other)
        assert relative_error(output_of(other), output_of(model)) < 1e-5


@pytest.fixture
def llama():
    return tiny_model("causal", "llama", num_hidden_layers=2)


@pytest.mark.parametrize(
    ("packing", "layout"),
    [
        ("auto_round:auto_gptq", lambda weight: weight.gptq(1)),
        ("auto_round", gptq),
        ("auto_round:auto_awq", Weight.awq),
    ],
)
def test_auto_rounds_formats(packing, layout, llama, tmp_path):
    name, bits = "model.layers.1.mlp.down_proj", 4 if "awq" in packing else 8
    settings = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    settings |= {"bits": 4, "group_size": 32, "sym": False, "extra_config": {name: {"bits": bits}}}
    settings["meta"] = {"quantizer": "gptqmodel:2.0"}
    write(tmp_path, llama, packed(llama, layout, {name: bits, "layers": 4}), settings)
    assert_opens_as(llama, tmp_path)


def test_overlapping_rules_whose_order_the_config_has_lost(llama, tmp_path):
    rules = {"+:.*down_proj": {"bits": 8}, "+:.*\\.mlp\\.": {"bits": 4}, "-:.*attn": {}}
    settings = GPTQ | {"dynamic": rules}
    write(tmp_path, llama, packed(llama, gptq, {"down_proj": 8, "mlp": 4}), settings)
    assert_opens_as(llama, tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    assert_opens_as(llama, tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gemma"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_embedding_stays_so(kind, tied, tmp_path):
    model = tiny_model("causal", kind, tie_word_embeddings=tied)
    tensors = packed(model, Weight.compressed, {"layers|embed": 4}, shuffled=True)
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight
        del tensors["lm_head.weight"]
    write(tmp_path, model, tensors, compressed("Linear", "Embedding"))
    assert_opens_as(model, tmp_path)
    loaded = sprat.load(tmp_path)
    table = loaded.model.embed_tokens
    assert isinstance(table, sprat.Embedding)
    assert tied == (getattr(loaded.lm_head, "_packed", None) is table._packed)


def test_an_embedding_that_does_more_than_look_up_is_dequantized(tmp_path):
    model = tiny_model("causal", "opt", tie_word_embeddings=False)
    write(
        tmp_path,
        model,
        packed(model, Weight.compressed, {"layers|positions": 4}),
        compressed("Module"),
    )
    with pytest.warns(UserWarning, match="PositionalEmbedding weights are dequantized"):
        assert_opens_as(model, tmp_path)


def test_a_quantized_head_under_a_config_that_ties_it(tmp_path):
    model = tiny_model("causal", "llama", tie_word_embeddings=True)
    write(tmp_path, model, packed(model, Weight.awq, {"layers|lm_head": 4}), AWQ)
    assert_opens_as(model, tmp_path)


def test_awq_divides_an_activation_by_its_scales(tmp_path):
    model = tiny_model("causal", "starcoder2")
    tensors, scales = packed(model, Weight.awq), torch.linspace(0.3, 3, 64)
    for number, block in enumerate(model.model.layers):
        block.mlp.act.register_forward_hook(lambda _, x, y: y / scales)
        tensors[f"model.layers.{number}.mlp.act.scales"] = scales.clone()
    write(tmp_path, model, tensors, AWQ)
    assert_opens_as(model, tmp_path)


def test_scales_of_an_attention_that_stays_in_float(llama, tmp_path):
    tensors = packed(llama, Weight.compressed)
    for part in ("q_scale", "k_scale", "v_zero_point", "k_proj.output_scale"):
        tensors[f"model.layers.0.self_attn.{part}"] = torch.ones(1)
    settings = compressed("Linear", kv_cache_scheme=FP8)
    settings["config_groups"]["attention"] = {
        "targets": ["LlamaAttention"],
        "input_activations": FP8,
    }
    write(tmp_path, llama, tensors, settings)
    with pytest.warns(UserWarning, match="KV cache stays in float"):
        assert_opens_as(llama, tmp_path)


def test_saved_masks(tmp_path):
    model = tiny_model("causal", "gptj")
    masks = {"bias": torch.ones(1, 1, 8, 8).bool(), "masked_bias": torch.tensor(-1e9)}
    masks = {f"transformer.h.0.attn.{name}": mask for name, mask in masks.items()}
    write(tmp_path, model, packed(model, gptq) | masks, GPTQ)
    assert_opens_as(model, tmp_path)


@pytest.mark.parametrize("pattern", [r"re:model\.language_model\.", r"re:language_model\.model\."])
def test_targets_may_use_the_names_in_the_files_or_in_transformers(pattern, tmp_path):
    model = tiny_model("causal", "gemma3")
    tensors = packed(model, Weight.compressed, {"language_model.layers": 4})
    renames = {r"^model\.language_model": "language_model.model", r"^model\.": ""}
    write(tmp_path, model, tensors, compressed(pattern), renames)
    assert_opens_as(model, tmp_path)


def test_a_layer_that_transformers_has_since_split(tmp_path):
    model = tiny_model("masked", "nomic_bert", num_hidden_layers=1)
    attention, weight = model.base_model.layers[0].self_attn, Weight(3 * 64, 64, group_size=32)
    weight.scales /= 64
    for name, values in zip("qkv", weight.values().chunk(3), strict=True):
        attention.get_submodule(f"{name}_proj").weight.data = values.clone()
    model.save_pretrained(tmp_path)  # In the layout that it was published in.
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    (fused,) = (name.removesuffix("weight") for name in tensors if "Wqkv.weight" in name)
    del tensors[f"{fused}weight"]
    write(tmp_path, model, tensors | {fused + p: t for p, t in gptq(weight)[1].items()}, GPTQ)
    assert_opens_as(model, tmp_path)


def test_no_pattern_hangs(llama, tmp_path):
    tensors, start = packed(llama, gptq), time.process_time()
    write(tmp_path, llama, tensors, GPTQ | {"dynamic": {"(.*)*x$": {}}})
    assert "format=" in str(sprat.load(tmp_path))
    write(tmp_path, llama, tensors, GPTQ | {"dynamic": {"(.|.|.)*[^a-z]$": {}}})
    with pytest.raises(ValueError, match="cannot match the regular expression"):
        sprat.load(tmp_path)
    assert time.process_time() - start < 10


def test_from_pretrained_leaves_other_tools_models_alone_unless_asked(llama, tmp_path):
    write(tmp_path, llama, packed(llama, gptq), GPTQ)
    with pytest.raises(ImportError, match="optimum|gptqmodel"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="keeps its formats"):
        request = sprat.SpratConfig("fp8")
        model = type(llama).from_pretrained(tmp_path, quantization_config=request)
    assert "format=fp8" not in str(model)
