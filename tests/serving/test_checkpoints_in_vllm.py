import shutil

import pytest
import safetensors.torch
import torch

import sprat
from checkpoint_edits import edit_config, edit_tensors, set_quantization
from engines import (
    DEVICE,
    DTYPE,
    ON_GPU,
    SAME,
    assert_refused,
    centred,
    engine,
    error_against,
    llama,
    model_in,
    served_logits,
)
from support import options_of, relative_error
from test_other_tools import (
    BF16_ERROR,
    DOWN,
    FIXTURES,
    FORMATS,
    INPUT_ERRORS,
    SPELLINGS,
    drop,
    drop_input_settings,
    fill,
    layers_of,
)
from test_published import GPTQ, compressed, gptq
from tiny_models import tiny_model
from writers import Weight, packed, write


def loaded(folder):
    return sprat.load(folder, device=DEVICE, dtype=DTYPE)


def error_of(llm, name):
    expected = safetensors.torch.load_file(FIXTURES / "expected" / f"{name}.safetensors")
    logits = served_logits(llm, expected["input_ids"][0].tolist())
    return relative_error(logits, centred(expected["logits"][0, :-1]))


@pytest.mark.parametrize("name", FORMATS)
def test_other_tools_checkpoints_give_their_writers_logits(name):
    with engine(FIXTURES / name, quantization="sprat") as llm:
        formats = {layer._spec.scheme.format for layer in layers_of(model_in(llm)).values()}
        assert formats == FORMATS[name]
        assert error_of(llm, name) < INPUT_ERRORS.get(min(formats).removesuffix("-2:4"), BF16_ERROR)


@pytest.mark.parametrize(
    "spelling",
    [
        "AutoGPTQ's files",
        "AutoAWQ's first keys",
        "compression_config",
        "tensors of old writers",
        "DeepSeek's FP8",
        "Mistral's FP8",
        "hf_quant_config.json alone",
    ],
)
def test_older_files_load_alike(spelling, tmp_path):
    name, edit = SPELLINGS[spelling]
    edit(shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True))
    with engine(tmp_path, quantization="sprat") as llm:
        assert error_of(llm, name) < INPUT_ERRORS.get(min(FORMATS[name]), BF16_ERROR)


def test_sprats_own_needs_no_flag_and_holds_each_weight_once(tmp_path):
    model = sprat.quantize(llama(attention_bias=True))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    sprat.save(model, tmp_path, max_shard_size="5KB")  # So that a layer's parts lie apart.
    with engine(tmp_path) as llm:
        assert error_against(model.to(DEVICE), llm) < SAME
        served = model_in(llm)
        assert len(layers_of(served)) == 4 * 2
        assert not [name for name, p in served.named_parameters() if p.dim() > 1 and "proj" in name]
        ours = served.model.layers[0].mlp.down_proj.weight
        assert torch.equal(ours, model.model.layers[0].mlp.down_proj.dequantize())
        with pytest.raises(RuntimeError, match="cannot load new weights"):
            served.load_weights([])


def test_a_merged_layer_may_mix_formats_and_floats(tmp_path):
    model = llama(num_hidden_layers=3, attention_bias=True)
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    formats = [format for format in sprat.formats() if format.removesuffix("-2:4").endswith("a16")]
    for name, format in zip(names[::2], formats, strict=False):
        layer = sprat.Linear.from_linear(model.get_submodule(name), **options_of(format))
        model.set_submodule(name, layer)
    mlp = model.model.layers[2].mlp
    mlp.up_proj = sprat.Linear.from_linear(mlp.up_proj, activation="relu")
    sprat.save(model, tmp_path)
    with engine(tmp_path) as llm:
        assert error_against(model.to(DEVICE), llm) < SAME


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_head(tied, tmp_path):
    model = sprat.quantize(llama(vocab_size=70, tie_word_embeddings=tied), skip=[])
    sprat.save(model, tmp_path)
    with engine(tmp_path) as llm:
        assert layers_of(model_in(llm).lm_head)
        assert error_against(model.to(DEVICE), llm) < SAME


# Their code in vLLM transposes, reorders, splits or renames what it loads.
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "falcon", "phi3", "qwen2", "opt"])
@pytest.mark.parametrize("writer", ["sprat", "gptq"])
def test_models_that_rearrange_their_weights(kind, writer, tmp_path):
    changes = {"num_attention_heads": 2, "num_key_value_heads": 2}  # A GPU takes no narrower heads.
    if kind == "falcon":
        changes |= {"new_decoder_architecture": True, "num_kv_heads": 2}
    model = tiny_model("causal", kind, **changes)
    renames = {"lm_head": "embed_out"} if kind == "gpt_neox" else {}
    if writer == "sprat" or kind == "gpt2":
        sprat.save(sprat.quantize(model, {"sprat": "w8a16", "gptq": "w4a16"}[writer]), tmp_path)
    else:
        write(tmp_path, model, packed(model, gptq), GPTQ, renames)
    with engine(tmp_path, quantization="sprat") as llm:
        assert error_against(loaded(tmp_path), llm) < SAME


def test_another_tools_quantized_embedding_stays_so(tmp_path):
    model = llama(tie_word_embeddings=False)
    write(tmp_path, model, packed(model, Weight.compressed, {"": 4}), compressed("Module"))
    with engine(tmp_path, quantization="sprat") as llm:
        assert layers_of(model_in(llm).model.embed_tokens)
        assert error_against(model.float(), llm) < SAME


@pytest.mark.parametrize("kind", ["llama", "gemma"])  # Gemma's head is the embedding itself.
def test_a_head_stays_tied_to_a_quantized_embedding(kind, tmp_path):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 70}
    model = tiny_model("causal", kind, tie_word_embeddings=True, **sizes)
    sprat.save(sprat.quantize(model, embeddings="w8a16"), tmp_path)
    with engine(tmp_path) as llm:
        assert not [name for name, p in model_in(llm).named_parameters() if p.dim() > 1]
        assert len(layers_of(model_in(llm))) == 4 * model.config.num_hidden_layers + 1
        assert error_against(loaded(tmp_path), llm) < SAME


def test_fp8_weights_keep_their_16_bit_inputs(tmp_path):
    shutil.copytree(FIXTURES / "ct-fp8-channel", tmp_path, dirs_exist_ok=True)
    edit_config(drop_input_settings)(tmp_path)
    with engine(tmp_path, quantization="sprat") as llm:
        assert error_of(llm, "ct-fp8-channel") < BF16_ERROR


def test_the_scales_of_a_quantized_cache_go_to_vllm(tmp_path, monkeypatch):
    # vLLM would want AVX-512, though no attention is run.
    monkeypatch.setattr("vllm.v1.attention.backends.cpu_attn._get_attn_isa", lambda *_, **__: "vec")
    shutil.copytree(FIXTURES / "modelopt-fp8", tmp_path, dirs_exist_ok=True)
    set_quantization(kv_cache_scheme={"dynamic": False, "num_bits": 8, "type": "float"})(tmp_path)
    scales = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(0.25) for x in "kv"}
    edit_tensors(lambda tensors: tensors.update(scales))(tmp_path)
    with engine(tmp_path, quantization="sprat", kv_cache_dtype="fp8") as llm:
        assert float(model_in(llm).model.layers[0].self_attn.attn._k_scale) == 0.25


def without(name):
    return edit_tensors(lambda tensors: [tensors.pop(key) for key in [*tensors] if name in key])


REFUSALS = {
    "sets rotation": ("gptq-signed", set_quantization(rotation="hadamard")),
    "version 'gemv'": ("awq", set_quantization(version="gemv")),
    f"lacks tensor {DOWN}.qzeros": ("awq", drop("qzeros")),
    f"lacks the codes or the scales of {DOWN}": ("awq", drop("scales")),
    f"{DOWN}.weight holds codes": ("ct-fp8-channel", drop("weight_scale")),
    f"lacks tensor {DOWN}.weight": ("awq", without(DOWN)),
    "lacks a part of tensor model.layers.0.self_attn.qkv_proj": ("awq", without("0.self_attn.k_")),
    "lacks tensor model.norm.weight": ("awq", without("model.norm")),
    "lacks tensor model.embed_tokens.weight": ("awq", without("embed_tokens")),
    "holds NaN": ("awq", fill("scales", torch.nan)),
    "sprat cannot run .*_proj: .*bits '5'": ("gptq-signed", set_quantization(bits=5)),
    "has a bias": ("awq", edit_tensors(lambda t: t.update({f"{DOWN}.bias": torch.ones(64)}))),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_run_is_refused_by_name(words, tmp_path):
    name, edit = REFUSALS[words]
    edit(shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True))
    assert_refused(words, tmp_path)


def test_offloading_is_refused():
    assert_refused("cannot be offloaded", FIXTURES / "awq", cpu_offload_gb=1)


@pytest.mark.parametrize(
    "name",
    [
        "awq",
        "gptq-signed",
        "ct-w8a8",
        "ct-nvfp4a16",
        "ct-sparse-fp8",
        "ct-fp8-block",
        "modelopt-nvfp4",
    ],
)
def test_dummy_weights_have_the_checkpoints_format(name):
    with engine(FIXTURES / name, quantization="sprat", load_format="dummy") as llm:
        ours, real = (
            min(layers_of(m).items())[1] for m in (model_in(llm), loaded(FIXTURES / name))
        )
        assert ours._spec.scheme == real._spec.scheme and served_logits(llm).isfinite().all()


def test_shuffled_and_sparse_layers_over_two_ranks(tmp_path):
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, or none")
    model = llama(num_key_value_heads=1, attention_bias=True, vocab_size=70)
    tensors = packed(model, gptq, {"layers|lm_head": 4}, shuffled=True)
    write(tmp_path, model, tensors, GPTQ | {"desc_act": True})
    model = loaded(tmp_path)
    mlp = model.model.layers[1].mlp
    mlp.down_proj = sprat.Linear.from_linear(
        llama().model.layers[1].mlp.down_proj, **options_of("w4a16-2:4")
    )
    sprat.save(model.to(DEVICE), tmp_path / "mixed")
    with engine(tmp_path / "mixed", tensor_parallel_size=2) as llm:
        assert error_against(model, llm) < SAME
