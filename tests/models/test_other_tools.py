"""Checkpoints that other tools wrote. fixtures/other_tools/make.py says how."""

import json
import shutil
import socket

import pytest
import safetensors.torch
import torch
import transformers

import sprat
from checkpoint_edits import (
    cut,
    edit_config,
    edit_json,
    edit_tensors,
    set_config,
    set_quantization,
)
from support import TESTS, float_layer, relative_error, run_python

FIXTURES = TESTS / "models" / "fixtures" / "other_tools"
FORMATS = {
    "awq": {"w4a16"},
    "gptq-signed": {"w4a16"},
    "gptq-v1-desc-act": {"w4a16"},
    "gptq-v2-dynamic": {"w4a16", "w8a16"},
    "gptq-2-bits": {"w2a16"},
    "gptq-3-bits": {"w3a16"},
    "bnb-nf4": {"nf4"},
    "bnb-fp4": {"nf4"},
    "modelopt-fp8": {"fp8"},
    "modelopt-nvfp4": {"nvfp4"},
    "ct-w3a16": {"w3a16"},
    "ct-w4afp8": {"w4afp8"},
    "ct-w8a8-fixed": {"w8a8"},
    "ct-fp8-block": {"fp8-block"},
    "ct-nvfp4": {"nvfp4"},
    "ct-w4a16": {"w4a16"},
    "ct-actorder": {"w4a16"},
    "ct-mixed": {"w4a16", "w8a16"},
    "ct-w8a8": {"w8a8"},
    "ct-fp8-channel": {"fp8"},
    "ct-fp8-tensor": {"fp8"},
    "ct-mxfp4": {"mxfp4"},
    "ct-mxfp8a16": {"mxfp8a16"},
    "ct-nvfp4a16": {"nvfp4a16"},
    "ct-sparse": {"w16a16-2:4"},
    "ct-sparse-fp8": {"fp8-2:4"},
    "ct-sparse-w8a8": {"w8a8-2:4"},
}
# The writers ran in bf16, which moves logits by about 1%, and did not round the layers' inputs.
BF16_ERROR = 0.02
INPUT_ERRORS = {
    "w8a8": 0.05,
    "fp8": 0.12,
    "w4afp8": 0.12,
    "fp8-block": 0.12,
    "mxfp4": 0.5,
    "nvfp4": 0.5,
}
DOWN = "model.layers.0.mlp.down_proj"


def layers_of(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, sprat.Linear)}


def error_of(model, name):
    expected = safetensors.torch.load_file(FIXTURES / "expected" / f"{name}.safetensors")
    with torch.no_grad():
        logits = model(expected["input_ids"].to(model.device)).logits
    return relative_error(logits, expected["logits"])


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_those_that_the_writer_decodes(name):
    model = sprat.load(FIXTURES / name, dtype=torch.float32)
    assert {layer._spec.scheme.format for layer in layers_of(model).values()} == FORMATS[name]
    for path, layer in layers_of(model).items():
        model.set_submodule(path, float_layer(layer.dequantize(), layer.bias))
    assert error_of(model, name) < BF16_ERROR


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_kernels_give_the_logits(name, device, request, monkeypatch):
    monkeypatch.setenv("SPRAT_STRICT", "1")
    device = request.getfixturevalue("gpu") if device == "gpu" else device
    model = sprat.load(FIXTURES / name, device=device)
    if device != "cpu" and model.dtype == torch.float32:
        model = sprat.load(FIXTURES / name, device=device, dtype=torch.float16)
    allowed = INPUT_ERRORS.get(min(FORMATS[name]).removesuffix("-2:4"), BF16_ERROR)
    assert error_of(model, name) < allowed


# compressed-tensors decodes NVFP4 to bf16.
@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        *((name, 1e-5) for name in ("bnb-nf4", "bnb-fp4", "modelopt-fp8")),
        *((name, 1e-5) for name in ("ct-w8a8-fixed", "ct-fp8-block")),
        ("ct-nvfp4", 2**-8),
    ],
)
def test_a_layer_has_its_writers_arithmetic_for_inputs_of_any_size(name, allowed):
    expected = safetensors.torch.load_file(FIXTURES / "expected" / f"{name}.safetensors")
    y = sprat.load(FIXTURES / name, dtype=torch.float32).get_submodule(DOWN)(
        expected["layer_input"]
    )
    for found, wanted in zip(y, expected["layer_output"], strict=True):
        assert (found - wanted).norm() <= allowed * wanted.norm()


def test_w4afp8_has_its_writers_arithmetic_but_for_rounding_fp32_scales():
    expected = safetensors.torch.load_file(FIXTURES / "expected" / "ct-w4afp8.safetensors")
    saved = safetensors.torch.load_file(FIXTURES / "ct-w4afp8" / "model.safetensors")
    layer = sprat.load(FIXTURES / "ct-w4afp8", dtype=torch.float32).get_submodule(DOWN)
    scales, state = saved[f"{DOWN}.weight_scale"], layer.state_dict()
    assert torch.equal(state["weight_scale"], scales.half())
    y = layer(expected["layer_input"])
    layer.load_state_dict(state | {"weight_scale": ((scales - scales.half()) * 2**11).half()})
    y += layer(expected["layer_input"]) / 2**11  # What the rounding took off.
    wanted = expected["layer_output"]
    assert ((y - wanted).norm(dim=1) <= 1e-5 * wanted.norm(dim=1)).all()


@pytest.mark.parametrize(
    "name", ["gptq-v1-desc-act", "ct-mixed", "ct-sparse-fp8", "ct-nvfp4", "bnb-fp4"]
)
def test_they_can_be_saved_as_sprats_own(name, tmp_path):
    model = sprat.load(FIXTURES / name)
    sprat.save(model, tmp_path)
    assert_same_weights(sprat.load(tmp_path), model)
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model)


def as_side_file(name, settings, weights="model.safetensors"):
    def edit(folder):
        set_quantization()(folder)
        edit_config(lambda config: config.pop("quantization_config"))(folder)
        (folder / name).write_text(json.dumps(settings))
        (folder / "model.safetensors").rename(folder / weights)

    return edit


def saved_as(encoding):
    def edit(folder):
        for path in folder.glob("*.json"):
            path.write_text(path.read_text(), encoding=encoding, newline="\r\n")

    return edit


def renamed(old, new):
    return edit_config(lambda config: config.update({new: config.pop(old)}))


def add_relics(tensors):
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    tensors[f"{DOWN}.bias"] = torch.zeros(64).half()
    del tensors[f"{DOWN}.g_idx"]


def drop_prefix(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("model.")] = tensors.pop(name)


def widen_scales(tensors):
    tensors[f"{DOWN}.scales"] = tensors[f"{DOWN}.scales"].float()


def with_parts_renamed(settings, **names):
    def rename(tensors):
        for key in list(tensors):
            module, _, part = key.rpartition(".")
            tensors[f"{module}.{names.get(part, part)}"] = tensors.pop(key)

    def edit(folder):
        (folder / "hf_quant_config.json").unlink(missing_ok=True)
        set_config(quantization_config=settings | {"quant_method": "fp8"})(folder)
        edit_tensors(rename)(folder)

    return edit


def store_as_floats(tensors):
    tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"].view(-1, 2).view(torch.bfloat16)


DEEPSEEK = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SPELLINGS = {
    "DeepSeek's FP8": (
        "ct-fp8-block",
        with_parts_renamed(DEEPSEEK, weight_scale="weight_scale_inv"),
    ),
    "AutoFP8's": ("modelopt-fp8", with_parts_renamed({"activation_scheme": "Static"})),
    "Mistral's FP8": (
        "modelopt-fp8",
        with_parts_renamed(
            {"activation_scheme": "static", "weight_block_size": None},
            weight_scale="weight_scale_inv",
            input_scale="activation_scale",
        ),
    ),
    "hf_quant_config.json alone": ("modelopt-nvfp4", set_config(quantization_config=None)),
    "bitsandbytes unnamed": ("bnb-nf4", set_quantization(quant_method=None)),
    "bitsandbytes for FSDP": ("bnb-nf4", edit_tensors(store_as_floats)),
    "a BOM and CRLF": ("ct-mixed", saved_as("utf-8-sig")),
    "UTF-16": ("gptq-v1-desc-act", saved_as("utf-16")),
    "AutoGPTQ's files": (
        "gptq-signed",
        as_side_file("quantize_config.json", {"bits": 4, "group_size": 32}, "4bit.safetensors"),
    ),
    "AutoAWQ's first keys": (
        "awq",
        as_side_file(
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
        ),
    ),
    "capitals": (
        "gptq-signed",
        as_side_file(
            "quantization_config.json",
            {"Quant_Method": "GPTQ", "BITS": 4, "Group_Size": 32, "format": "GPTQ", "sym": None},
        ),
    ),
    "compression_config": ("ct-w4a16", renamed("quantization_config", "compression_config")),
    "torch_dtype": ("ct-w4a16", renamed("dtype", "torch_dtype")),
    "no dtype": ("ct-w4a16", set_config(dtype=None)),
    "LLaMA": ("awq", set_config(architectures=["LLaMAForCausalLM"])),
    "4.0 bits": ("awq", set_quantization(bits=4.0)),
    "desc_act denied": ("gptq-v1-desc-act", set_quantization(desc_act=False)),
    "tensors of old writers": ("gptq-signed", edit_tensors(add_relics)),
    "saved without its head": ("awq", edit_tensors(drop_prefix)),
    "unknown settings that are off": ("awq", set_quantization(rotation=None, new_trick=False)),
    "fp32 scales": ("awq", edit_tensors(widen_scales)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_load_alike(spelling, copy_of):
    name, edit = SPELLINGS[spelling]
    folder = copy_of(name)
    edit(folder)
    assert_same_weights(sprat.load(folder), sprat.load(FIXTURES / name))


def edit_group(section, **changes):
    def change(config):
        (group,) = config["quantization_config"]["config_groups"].values()
        group[section] = {**(group[section] or {}), **changes}

    return edit_config(change)


def fill(part, value):
    return edit_tensors(lambda tensors: tensors[f"{DOWN}.{part}"].fill_(value))


def drop(part):
    return edit_tensors(lambda tensors: tensors.pop(f"{DOWN}.{part}"))


def drop_shard(folder):
    min(folder.glob("model-*.safetensors")).unlink()


def add_expert(tensors):
    tensors["model.layers.0.mlp.experts.0.up_proj.qweight"] = torch.ones(1).int()


FP4_STATE = "weight.quant_state.bitsandbytes__fp4"
INDEX = "model.safetensors.index.json"
REFUSALS = {
    "format 'bitblas', only gptq, gptq_v2": (
        "gptq-signed",
        set_quantization(checkpoint_format="bitblas"),
    ),
    "sets is_marlin_format": ("gptq-signed", set_quantization(is_marlin_format=True)),
    "sets rotation, which": ("gptq-signed", set_quantization(rotation="hadamard")),
    "sets meta.rotation": ("gptq-signed", set_quantization(meta={"rotation": "random"})),
    "sets new_trick": ("awq", set_quantization(new_trick={"on": True})),
    "sets smoothing": ("ct-w8a8", edit_group("weights", smoothing=0.5)),
    "act_bits '8'": ("gptq-signed", set_quantization(act_bits=8)),
    f"lacks tensor {DOWN}.g_idx": ("gptq-v1-desc-act", drop("g_idx")),
    f"lacks tensor {DOWN}.weight_g_idx": ("ct-actorder", drop("weight_g_idx")),
    "pack_dtype 'int16'": ("gptq-signed", set_quantization(pack_dtype="int16")),
    "bits '5', only 4, 8, 3, 2": ("gptq-signed", set_quantization(bits=5)),
    "zero points are not symmetric": ("gptq-3-bits", fill("qzeros", 0)),
    "and not LLM.int8": ("bnb-nf4", set_quantization(load_in_8bit=True)),
    f"lacks tensor {DOWN}.weight.nested_absmax": ("bnb-nf4", drop("weight.nested_absmax")),
    f"lacks tensor {DOWN}.weight.quant_state": ("bnb-fp4", drop(FP4_STATE)),
    "bitsandbytes__fp4 is damaged": ("bnb-fp4", fill(FP4_STATE, 255)),
    "does not hold the values of nf4": ("bnb-nf4", fill("weight.quant_map", 1)),
    f"lacks tensor {DOWN}.input_scale": ("ct-w8a8-fixed", drop("input_scale")),
    r"weight_input_scale must be in .* got 0": ("modelopt-fp8", fill("input_scale", 0)),
    r"weight_input_scale must be in .* got inf": ("ct-nvfp4", fill("input_global_scale", 0)),
    "quant_algo is both": ("modelopt-nvfp4", set_quantization(quant_algo="FP8")),
    "quant_algo 'int4_awq'": (
        "ct-w4a16",
        set_config(quantization_config={"quant_algo": "INT4_AWQ"}),
    ),
    "fmt 'e5m2'": ("ct-fp8-block", with_parts_renamed(DEEPSEEK | {"fmt": "e5m2"})),
    r"weight_scale must be .* of shape \[1, 4\]": (
        "ct-fp8-block",
        edit_group("weights", block_structure=[128, 64]),
    ),
    "bits must be a whole number; got '4'": ("awq", set_quantization(bits="4")),
    "group_size must be positive": ("gptq-signed", set_quantization(group_size=0)),
    r"scales must be .* of shape \[2, 64\], but": ("gptq-signed", set_quantization(group_size=64)),
    "it claims symmetric GPTQ v2": (
        "gptq-signed",
        set_quantization(format="gptq_v2"),
    ),
    "format is both 'gptq_v2' and 'gptq'": (
        "gptq-v2-dynamic",
        edit_json(
            "quantize_config.json", lambda c: c.update(format="gptq", checkpoint_format=None)
        ),
    ),
    "rule '-:model' leaves it in float": ("gptq-signed", set_quantization(dynamic={"-:model": {}})),
    "cannot match the regular expression": ("gptq-signed", set_quantization(dynamic={"(": {}})),
    "g_idx does not give 32 inputs to each group from 0 to 2": (
        "gptq-v1-desc-act",
        fill("g_idx", 3),
    ),
    "weight_g_idx does not give": ("ct-actorder", fill("weight_g_idx", -1)),
    "g_idx does not give 32 inputs": ("gptq-v1-desc-act", fill("g_idx", 0)),
    f"lacks tensor {DOWN}.qzeros": ("awq", drop("qzeros")),
    f"lacks tensor {DOWN}.qweight": ("awq", drop("qweight")),
    f"{DOWN}.weight holds codes": ("ct-fp8-channel", drop("weight_scale")),
    f"{DOWN}: weight_scale holds NaN": ("awq", fill("scales", torch.nan)),
    "weight_channel_scale holds NaN or infinity": ("ct-nvfp4a16", fill("weight_global_scale", 0)),
    "version 'gemv', only gemm": ("awq", set_quantization(version="GEMV")),
    "quant_method 'hqq'": ("awq", set_quantization(quant_method="hqq")),
    "unexpected tensor model.layers.0.mlp.experts.0": ("awq", edit_tensors(add_expert)),
    "format 'marlin-24'": ("ct-w4a16", set_quantization(format="marlin-24")),
    "format 'sparse-bitmask'": (
        "ct-sparse",
        set_quantization(sparsity_config={"format": "sparse-bitmask"}),
    ),
    "sets transform_config": ("ct-w4a16", set_quantization(transform_config={"config_groups": {}})),
    "block_structure must be two positive": (
        "ct-fp8-channel",
        edit_group("weights", strategy="block"),
    ),
    "no format for float6": ("ct-mxfp8a16", edit_group("weights", num_bits=6)),
    "outputs are quantized": ("ct-w8a8", edit_group("output_activations", num_bits=8)),
    "values that do not fit in 4 bits": ("ct-w8a8", edit_group("weights", num_bits=4)),
    "the config ignores it": ("ct-w4a16", set_quantization(ignore=["re:.*mlp"])),
    "none of the config_groups targets it": ("ct-w4a16", set_quantization(config_groups={})),
    r"weight_shape is \[7, 7\]": ("ct-w4a16", fill("weight_shape", 7)),
    "does not keep two of every four": ("ct-sparse", fill("bitmask", 0b0111_0011)),
    "model.safetensors is damaged": ("awq", cut("model.safetensors")),
    f"no model-00001-of-.*, which {INDEX} names": ("ct-mixed", drop_shard),
    "not a file beside it": (
        "ct-mixed",
        edit_json(INDEX, lambda index: index["weight_map"].update(a="../model.safetensors")),
    ),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_run_is_refused_by_name(words, copy_of):
    name, edit = REFUSALS[words]
    folder = copy_of(name)
    edit(folder)
    with pytest.raises((FileNotFoundError, ValueError), match=words):
        sprat.load(folder)


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        (
            "ct-nvfp4a16",
            edit_group("input_activations", type="float", num_bits=8),
            "made for float8 inputs run with 16-bit ones",
        ),
        ("ct-w4a16", set_quantization(kv_cache_scheme={"num_bits": 8}), "KV cache stays in float"),
    ],
)
def test_running_otherwise_than_the_config_says_is_reported(name, edit, words, copy_of):
    folder = copy_of(name)
    edit(folder)
    with pytest.warns(UserWarning, match=words):
        assert_same_weights(sprat.load(folder), sprat.load(FIXTURES / name))


@pytest.mark.parametrize("name", FORMATS)
def test_from_pretrained_opens_them_when_asked(name):
    kind, request = transformers.AutoModelForCausalLM, sprat.SpratConfig()
    model = kind.from_pretrained(FIXTURES / name, quantization_config=request)
    assert_same_weights(model, sprat.load(FIXTURES / name))


def drop_input_settings(config):
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = None


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("ct-fp8-block", edit_group("input_activations", group_size=64)),
        ("ct-w8a8", edit_group("input_activations", symmetric=False)),
        ("ct-w8a8", edit_group("input_activations", strategy="group", group_size=32)),
    ],
)
def test_inputs_are_never_rounded_more_coarsely_than_the_config_says(name, edit, copy_of):
    folder = copy_of(name)
    edit(folder)
    with pytest.warns(UserWarning, match="run with 16-bit ones"):
        model = sprat.load(folder, dtype=torch.float32)
    assert all(layer._spec.scheme.format.endswith("a16") for layer in layers_of(model).values())
    assert error_of(model, name) < BF16_ERROR


@pytest.mark.parametrize("name", ["ct-fp8-channel", "ct-fp8-block", "ct-sparse-fp8"])
def test_fp8_weights_keep_their_16_bit_inputs(name, copy_of):
    edit_config(drop_input_settings)(folder := copy_of(name))
    model = sprat.load(folder, dtype=torch.float32)
    assert {layer._spec.scheme.format for layer in layers_of(model).values()} == {"fp8a16"}
    assert error_of(model, name) < BF16_ERROR


@pytest.mark.subprocess
@pytest.mark.parametrize("told", ["1", "0"], ids=["told so", "not told"])
def test_a_hub_name_opens_from_the_cache_with_no_network(told, tmp_path):
    repository, commit = tmp_path / "models--tiny--llama", "0" * 40
    shutil.copytree(FIXTURES / "awq", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "4bit").write_text(commit)
    program = (
        "import sprat; print(sprat.load('tiny/llama', revision='4bit')); sprat.load('no/such')"
    )
    with socket.socket() as deaf:  # Bound and not listening, so it refuses connections.
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HUB_OFFLINE": told}
        result = run_python("-c", program, check=False, HF_HUB_CACHE=str(tmp_path), **hub)
    assert "format=w4a16" in result.stdout
    assert "no folder no/such, here or on the Hub" in result.stderr
