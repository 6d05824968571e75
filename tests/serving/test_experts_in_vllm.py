import pytest
import torch

import sprat
from engines import DEVICE, DTYPE, ON_GPU, SAME, assert_refused, engine, error_against, model_in
from sprat.vllm.experts_receiver import saved_name_of
from test_mixtures import FP8_BLOCKS, LAYOUTS, experts_in
from tiny_models import tiny_mixture
from writers import (
    MIXTRAL_NAMES,
    QWEN_NAMES,
    mxfp4_experts,
    stacked_fp8_experts,
    with_packed_experts,
    write,
)

SIZES = {"hidden_size": 128, "head_dim": 32}


def published(folder, kind, layout="gptq", lacking="nothing", **how):
    model, (pack, settings) = tiny_mixture(kind, **SIZES), LAYOUTS[layout]
    tensors = with_packed_experts(model.state_dict(), model, pack, **how)
    renames = {r"\.mlp\.": ".block_sparse_moe."} if kind == "mixtral" else {}
    write(folder, model, {k: t for k, t in tensors.items() if lacking not in k}, settings, renames)
    return model


def assert_serves(folder, model, layers=2, **options):
    with engine(folder, **{"quantization": "sprat"} | options) as llm:
        assert len(experts_in(model_in(llm))) == layers
        assert error_against(model, llm) < 2 * SAME


@pytest.mark.parametrize(
    ("kind", "layout", "how"),
    [
        ("qwen2_moe", "compressed-tensors", {}),
        ("mixtral", "gptq", {"names": MIXTRAL_NAMES, "shuffled": True}),
        ("mixtral", "awq", {"names": QWEN_NAMES}),
    ],
)
def test_published_experts(kind, layout, how, tmp_path):
    assert_serves(tmp_path, published(tmp_path, kind, layout, **how))


def test_mxfp4_of_gpt_oss(tmp_path):
    model = tiny_mixture("gpt_oss", **SIZES | {"head_dim": 64})
    write(tmp_path, model, mxfp4_experts(model), {"quant_method": "mxfp4"})
    assert_serves(tmp_path, model)


def test_fp8_experts_that_are_saved_as_stacks(tmp_path):
    model = tiny_mixture("qwen3_moe", **SIZES, moe_intermediate_size=128)
    write(tmp_path, model, stacked_fp8_experts(model, 128, flipped=True), FP8_BLOCKS)
    expected = experts_in(sprat.load(tmp_path))
    with engine(tmp_path, quantization="sprat") as llm:
        for ours, theirs in zip(experts_in(model_in(llm)), expected, strict=True):
            for part in ("up", "down"):
                values = (getattr(e._weights(), part).dequantize().cpu() for e in (ours, theirs))
                assert torch.equal(*values)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_float_experts_are_quantized_as_sprats_own_were(kind, tmp_path):
    model = tiny_mixture(kind, DTYPE, **SIZES | {"head_dim": 64})
    model.save_pretrained(tmp_path / "float")
    sprat.save(sprat.quantize(model.to(DEVICE)), tmp_path / "ours")
    assert_serves(tmp_path / "float", model)
    assert_serves(tmp_path / "ours", model, quantization=None)


def test_rotated_experts(tmp_path):
    model = tiny_mixture("qwen3_moe", DTYPE, **SIZES | {"head_dim": 64}).to(DEVICE)
    formats = {"*": "w8a16", "experts": "w8a8"}
    sprat.save(sprat.quantize(model, formats, rotate=True), tmp_path)
    assert_serves(tmp_path, model)


@pytest.mark.skipif(not ON_GPU, reason="vLLM's own kernels for float experts need a GPU")
def test_experts_that_were_left_in_float_stay_so(tmp_path):
    model = tiny_mixture("qwen3_moe", DTYPE, **SIZES).to(DEVICE)
    sprat.save(sprat.quantize(model, skip=["layers.1.mlp.experts"]), tmp_path)
    assert_serves(tmp_path, model, layers=1)


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor", "expert"])
def test_parallelism(by_expert, tmp_path):
    model = published(tmp_path, "qwen3_moe", shuffled=True)
    how = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    with engine(tmp_path, quantization="sprat", **how) as llm:
        assert error_against(model, llm) < 2 * SAME


def test_random_experts_are_quantized_too(tmp_path):
    published(tmp_path, "qwen3_moe")
    with engine(tmp_path, quantization="sprat", load_format="dummy") as llm:
        assert len(experts_in(model_in(llm))) == 2
        assert all(p.dim() < 3 for p in model_in(llm).parameters())


@pytest.mark.parametrize(
    ("lacking", "words"),
    [("1.mlp.experts.2.up", "lacks the up of"), ("1.mlp.experts", "lacks some of the experts")],
)
def test_missing_experts_are_named(lacking, words, tmp_path):
    published(tmp_path, "qwen3_moe", lacking=lacking)
    assert_refused(words, tmp_path)


def test_missing_biases_of_float_experts_are_named(tmp_path):
    model = tiny_mixture("gpt_oss", **SIZES | {"head_dim": 64})
    tensors = {k: t for k, t in model.state_dict().items() if "1.mlp.experts.down_proj_b" not in k}
    model.save_pretrained(tmp_path, state_dict=tensors)
    assert_refused("lacks the biases of .*layers.1", tmp_path)


def test_a_layer_finds_its_experts_by_number_and_then_by_name():
    saved = [
        f"{root}.layers.{number}.mlp.experts" for root in ("model", "mtp") for number in (1, 11)
    ]
    assert saved_name_of("model.layers.1.block_sparse_moe.experts", saved) == saved[0]
    assert saved_name_of("draft.mtp.layers.11.mlp.experts", saved) == saved[3]
    assert saved_name_of("model.layers.2.mlp.experts", saved) is None
    with pytest.raises(ValueError, match="cannot tell"):
        saved_name_of("layers.1.mlp.experts", saved)
