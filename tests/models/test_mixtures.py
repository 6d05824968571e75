"""Models whose experts are quantized by sprat, or were by other tools."""

import copy

import pytest
import torch

import sprat
from sprat.cli.main import main
from support import logits_of, relative_error
from tiny_models import tiny_mixture
from writers import (
    MIXTRAL_NAMES,
    QWEN_NAMES,
    mxfp4_experts,
    packed,
    stacked_fp8_experts,
    with_packed_experts,
    write,
)

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "format": "gptq_v2"}
WEIGHTS = {"num_bits": 4, "group_size": 32, "symmetric": False}
COMPRESSED = {"config_groups": {"only": {"targets": ["Linear"], "weights": WEIGHTS}}}
LAYOUTS = {
    "gptq": (lambda weight: weight.gptq(2), GPTQ),
    "awq": (lambda weight: weight.awq(), {"quant_method": "awq", "group_size": 32}),
    "compressed-tensors": (lambda weight: weight.compressed(), COMPRESSED),
}


def experts_in(model):
    return [module for module in model.modules() if isinstance(module, sprat.Experts)]


def size_of(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def published(folder, kind, layout="gptq", renames=None, change=None, **how):
    model, (pack, settings) = tiny_mixture(kind), LAYOUTS[layout]
    tensors = packed(model, pack, {"self_attn|shared_expert(s)?[.]": 4})
    tensors = with_packed_experts(tensors, model, pack, **how)
    change and change(tensors)
    write(folder, model, tensors, settings, renames)
    return model


def assert_opens_as(folder, model, layers=2):
    loaded = sprat.load(folder)
    assert len(experts_in(loaded)) == layers
    assert relative_error(logits_of(loaded), logits_of(model)) < 1e-5
    return loaded


@pytest.mark.parametrize(
    "kind", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "llama4_text", "nemotron_h"]
)
def test_experts_are_quantized_and_routers_are_not(kind, tmp_path):
    floats = tiny_mixture(kind)
    model = sprat.quantize(copy.deepcopy(floats), "w8a16")
    assert experts_in(model) and model.num_parameters() == floats.num_parameters()
    assert not any(p.dim() == 3 for name, p in model.named_parameters() if "expert" in name)
    routers = [
        name
        for name, _ in floats.named_parameters()
        if name.endswith(("gate.weight", "router.weight"))
    ]
    assert routers and all(model.get_parameter(name).is_floating_point() for name in routers)
    assert 0 < relative_error(logits_of(model), logits_of(floats)) < 0.03
    sprat.save(model, tmp_path)
    assert torch.equal(logits_of(sprat.load(tmp_path)), logits_of(model))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_rotated_experts_are_saved_and_turned_back(kind, is_calibrated, tmp_path):
    floats, batches = tiny_mixture(kind), is_calibrated and [torch.randint(9, (4, 64))]
    model = sprat.quantize(copy.deepcopy(floats), "w8a8", rotate=True, calibration=batches)
    assert "down_proj.weight_input_rotation" in experts_in(model)[0].state_dict()
    sprat.save(model, tmp_path)
    assert torch.equal(logits_of(sprat.load(tmp_path)), logits_of(model))
    found, wanted = (m.model.layers[1].mlp.experts for m in (model.dequantize(), floats))
    for name in ("gate_up_proj", "down_proj"):
        assert relative_error(getattr(found, name).data, getattr(wanted, name).data) < 0.01


def test_a_model_of_qwen3s_proportions_shrinks():
    import transformers

    with torch.device("meta"):
        config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    assert size_of(model) > 3.5 * size_of(sprat.quantize(model))


def test_skip_leaves_experts_in_float_and_hooks_stay():
    model, calls = tiny_mixture("mixtral"), []
    model.model.layers[0].mlp.experts.register_forward_hook(lambda *call: calls.append(call[0]))
    logits_of(sprat.quantize(model, skip=["layers.1.mlp.experts"]))
    assert calls == experts_in(model) == [model.model.layers[0].mlp.experts]


def test_experts_that_compute_something_else_are_named_and_left():
    model = tiny_mixture("mixtral")
    model.model.layers[1].mlp.experts.act_fn = torch.nn.Mish()
    with pytest.warns(UserWarning, match=r"what MixtralExperts does.* in float: \d\d%"):
        assert len(experts_in(sprat.quantize(model))) == 1


def test_a_bad_expert_is_named_and_nothing_is_replaced():
    model = tiny_mixture("mixtral")
    model.model.layers[1].mlp.experts.down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="cannot quantize model.layers.1.mlp.experts: .*NaN"):
        sprat.quantize(model)
    assert not experts_in(model)


def test_experts_that_the_config_would_not_build_are_not_saved(tmp_path):
    model = sprat.quantize(tiny_mixture("mixtral"))
    weights = (torch.randn(4, 128, 64), torch.randn(4, 64, 64))
    model.model.layers[0].mlp.experts = sprat.Experts.from_weights(*weights, activation="gelu")
    with pytest.raises(ValueError, match="layers.0.mlp.experts: the model's config has no such"):
        sprat.save(model, tmp_path)


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_calibration_helps_each_expert_that_has_tokens(kind):
    floats, batches = tiny_mixture(kind), [torch.randint(3, 9, (4, 64)) for _ in range(2)]
    others = [name for name, m in floats.named_modules() if isinstance(m, torch.nn.Linear)]
    with torch.no_grad():
        expected = floats(batches[0]).logits
        plain, calibrated = (
            sprat.quantize(copy.deepcopy(floats), skip=others, calibration=c, progress=False)
            for c in (None, batches)
        )
        errors = [relative_error(m(batches[0]).logits, expected) for m in (plain, calibrated)]
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.formats("w4a16", "w8a16-2:4")
def test_an_expert_that_calibration_never_reaches_is_rounded_to_nearest(format):
    floats, prune = tiny_mixture("mixtral"), "magnitude" if "2:4" in format else None
    plain = sprat.quantize(copy.deepcopy(floats), format, prune=prune)
    calibrated = sprat.quantize(floats, format, calibration=[torch.tensor([[5]])], progress=False)
    first, second = (experts_in(m)[0]._weights().up.dequantize() for m in (plain, calibrated))
    assert (first == second).flatten(1).all(1).sum() >= 2
    assert relative_error(second, first) < 0.2


def test_the_command_quantizes_experts(tmp_path):
    (model := tiny_mixture("qwen3_moe")).save_pretrained(tmp_path / "float")
    assert main(["quantize", str(tmp_path / "float"), str(tmp_path / "out"), "--device=cpu"]) == 0
    assert_opens_as(tmp_path / "out", sprat.quantize(model))


@pytest.mark.parametrize(
    ("kind", "layout", "names", "renames"),
    [
        ("qwen3_moe", "gptq", QWEN_NAMES, {}),
        ("qwen2_moe", "awq", QWEN_NAMES, {}),
        ("deepseek_v3", "compressed-tensors", QWEN_NAMES, {}),
        ("mixtral", "gptq", MIXTRAL_NAMES, {r"\.mlp\.": ".block_sparse_moe."}),
        ("mixtral", "awq", QWEN_NAMES, {}),
        ("mixtral", "compressed-tensors", QWEN_NAMES, {r"\.mlp\.": ".block_sparse_moe."}),
        ("llama4_text", "compressed-tensors", QWEN_NAMES, {}),
        ("gpt_oss", "compressed-tensors", QWEN_NAMES, {r"experts\.(\d)": r"experts.experts.\1"}),
    ],
)
def test_published_experts(kind, layout, names, renames, tmp_path):
    model = published(tmp_path, kind, layout, renames, names=names)
    assert_opens_as(tmp_path, model, layers=1 if kind == "deepseek_v3" else 2)
    asked = type(model).from_pretrained(tmp_path, quantization_config=sprat.SpratConfig())
    assert experts_in(asked) and relative_error(logits_of(asked), logits_of(model)) < 1e-5


def test_experts_with_orders_and_zero_points_of_their_own_are_saved_again(tmp_path):
    def plain_if_first(expert, weight):
        if expert == 0:
            weight.zeros[:], weight.groups = 8, weight.groups.sort().values

    model = published(tmp_path, "gpt_oss", shuffled=True, edit=plain_if_first)
    sprat.save(assert_opens_as(tmp_path, model), tmp_path / "again")
    assert_opens_as(tmp_path / "again", model)


def test_mxfp4_of_gpt_oss(tmp_path):
    model = tiny_mixture("gpt_oss", intermediate_size=96)
    write(tmp_path, model, mxfp4_experts(model), {"quant_method": "mxfp4"})
    assert "mxfp4a16" in repr(assert_opens_as(tmp_path, model))


FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("kind", "hidden", "inner", "block", "flipped"),
    [
        ("qwen3_moe", 256, 128, 128, False),
        ("qwen3_moe", 256, 128, 128, True),  # As Qwen3-VL's. Its gate and up are square.
        ("qwen3_moe", 256, 256, 128, True),  # Here the down is.
        ("qwen3_moe", 64, 96, None, False),
        ("llama4_text", 64, 96, None, False),
        ("gpt_oss", 64, 96, None, False),
    ],
)
def test_fp8_experts_that_are_saved_as_stacks(kind, hidden, inner, block, flipped, tmp_path):
    key = "moe_intermediate_size" if kind == "qwen3_moe" else "intermediate_size"
    model = tiny_mixture(kind, hidden_size=hidden, **{key: inner})
    settings = FP8_BLOCKS if block else {"quant_method": "fp8", "activation_scheme": "static"}
    write(tmp_path, model, stacked_fp8_experts(model, block, flipped), settings)
    loaded = sprat.load(tmp_path)
    assert repr(loaded).count("format=fp8-block" if block else "format=fp8,") >= 2
    found = loaded.dequantize().state_dict()
    assert all(torch.equal(found[key], tensor) for key, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("holds codes, but", lambda key, scales: {}),
        (
            "0.down_proj.weight holds codes",
            lambda key, scales: {} if "down" in key else {key: scales},
        ),
        (r"_scale_inv must have \d+ experts, but has 2", lambda key, scales: {key: scales[:2]}),
    ],
)
def test_a_stack_of_fp8_experts_needs_all_its_scales(words, change, tmp_path):
    tensors = stacked_fp8_experts(model := tiny_mixture("qwen3_moe"), 128)
    for key in [key for key in tensors if "layers.1." in key and key.endswith("scale_inv")]:
        tensors |= change(key, tensors.pop(key))
    write(tmp_path, model, tensors, FP8_BLOCKS)
    with pytest.raises(ValueError, match=words):
        sprat.load(tmp_path)


def test_a_missing_bias_of_one_expert_is_named(tmp_path):
    published(tmp_path, "gpt_oss", change=lambda t: t.pop(f"{EXPERT}.up_proj.bias"))
    with pytest.raises(ValueError, match=f"lacks tensor {EXPERT}.up_proj.bias"):
        sprat.load(tmp_path)


def test_a_layer_of_experts_in_several_formats_is_dequantized(tmp_path):
    model, (pack, settings) = tiny_mixture("qwen3_moe"), LAYOUTS["gptq"]
    tensors = with_packed_experts(model.state_dict(), model, pack)
    name = "model.layers.1.mlp.experts.2.down_proj"
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(name)}
    tensors[f"{name}.weight"] = model.model.layers[1].mlp.experts.down_proj.data[2].clone()
    write(tmp_path, model, tensors, settings)
    with pytest.warns(UserWarning, match="some experts are dequantized"):
        assert_opens_as(tmp_path, model, layers=1)


def moved(old, new):
    return lambda tensors: tensors.update(
        {key.replace(old, new): tensors.pop(key) for key in [*tensors] if old in key}
    )


EXPERT = "model.layers.1.mlp.experts.3"
DAMAGE = {
    "lacks the up of model.layers.1.mlp.experts.3": moved(f"{EXPERT}.up_proj", "model.spare"),
    f"lacks tensor {EXPERT}.down_proj.scales": lambda t: t.pop(f"{EXPERT}.down_proj.scales"),
    f"unexpected layer {EXPERT}0": lambda t: t.update({f"{EXPERT}0.w1.scales": torch.ones(1)}),
    "has both": lambda t: t.update({f"{EXPERT}.w2.scales": torch.ones(1)}),
    f"{EXPERT}.gate_proj: weight_scale holds NaN": lambda t: t[f"{EXPERT}.gate_proj.scales"].fill_(
        torch.nan
    ),
    "has a bias, which the model has no place for": lambda t: t.update(
        {f"{EXPERT}.down_proj.bias": torch.ones(64)}
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damaged_experts_are_named(words, tmp_path):
    published(tmp_path, "qwen3_moe", change=DAMAGE[words])
    with pytest.raises(ValueError, match=words):
        sprat.load(tmp_path)
