"""One process of test_sharding.py, under torchrun."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import sprat
from sprat.formats.spec import INPUT_ORDER
from support import logits_of, options_of, relative_error, tiny_gpt2, tiny_llama
from tiny_models import tiny_mixture

SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 8}


def llama():
    model = tiny_llama(torch.float32, **SIZES, num_key_value_heads=4, attention_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.05)
    return model


def shuffled(model):
    for layer in model.modules():
        if isinstance(layer, sprat.Linear):
            order = torch.randperm(layer.in_features).int()
            layer.load_state_dict(layer.state_dict() | {INPUT_ORDER: order})
    return model


def codes_in(model, word="_proj"):
    return sum(
        t.numel()
        for name, t in model.state_dict().items()
        if word in name and name.endswith(".weight")
    )


def gradient_of(model):
    x = torch.linspace(-1, 1, 5 * model.config.hidden_size).sin().view(1, 5, -1).requires_grad_()
    model(inputs_embeds=x).logits.square().sum().backward()
    return x.grad


def check_whole_models(mesh):
    prompt = torch.tensor([[5, 6, 7]])
    for whole in (
        sprat.quantize(llama(), "w4a16", skip=["lm_head", "k_proj", "layers.0.mlp.down_proj"]),
        shuffled(sprat.quantize(llama(), "w4a16", group_size=64)),
        sprat.quantize(llama(), **options_of("w8a16-2:4")),
        sprat.quantize(llama(), "mxfp4a16"),
    ):
        model = sprat.shard(copy.deepcopy(whole), mesh)
        assert codes_in(model) * mesh.size() == codes_in(whole)
        held = (t for t in (*model.parameters(), *model.buffers()))
        assert all(t.untyped_storage().nbytes() == t.nbytes for t in held)
        assert relative_error(logits_of(model), logits_of(whole)) < 1e-5
        assert relative_error(gradient_of(model), gradient_of(whole)) < 1e-5
        assert torch.equal(*(m.generate(prompt, max_new_tokens=4) for m in (model, whole)))
    with pytest.raises(ValueError, match="sharded already"):
        sprat.shard(model, mesh)
    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(ValueError, match="only its shard"):
            sprat.save(model, folder)
        with pytest.raises(ValueError, match="only its shard"):
            model.save_pretrained(folder)


def check_row_layers(mesh):
    """Every run of inputs has the same largest one, so that tokens round as they do whole."""
    for format, k in [*((name, 512) for name in sprat.formats()), ("w4a16", 29568)]:
        layer = sprat.Linear.from_linear(
            torch.nn.Linear(k, 12), **options_of(format), activation="silu"
        )
        x = torch.rand(3, k).index_fill_(1, torch.arange(0, k, k // 4), -2)
        model = sprat.shard(torch.nn.Sequential(layer), mesh, {"0": "row"})
        assert (
            relative_error(model(x.chunk(mesh.size(), 1)[mesh.get_local_rank()]), layer(x)) < 1e-5
        )


def check_experts(mesh):
    sizes = {"intermediate_size": 160}  # Its five runs of 32 are not dealt evenly.
    for kind in ("mixtral", "gpt_oss", "llama4_text"):
        whole = sprat.quantize(tiny_mixture(kind, **sizes), group_size=64)
        plans = [{"experts": "inner"}, {"experts": "expert"}]
        if kind == "mixtral":
            plans[0], whole = None, sprat.quantize(tiny_mixture(kind, **sizes), group_size=None)
        for plan in plans:
            model = sprat.shard(copy.deepcopy(whole), mesh, plan)
            assert codes_in(model, "experts") < 0.45 * codes_in(whole, "experts")
            assert relative_error(logits_of(model), logits_of(whole)) < 1e-5
            assert relative_error(gradient_of(model), gradient_of(whole)) < 1e-5
    with pytest.raises(ValueError, match="experts 64 wide .* that work are 1, 2$"):
        sprat.shard(sprat.quantize(tiny_mixture("mixtral")), mesh, {"experts": "inner"})


def check_a_plan_and_refusals(mesh):
    whole = tiny_gpt2()
    whole = sprat.quantize(whole, group_size=None, skip=["lm_head", "c_fc"])
    with pytest.raises(ValueError, match="does not have Llama's layers"):
        sprat.shard(whole, mesh)
    model = sprat.shard(copy.deepcopy(whole), mesh, {"c_fc": "column", "mlp.c_proj": "row"})
    assert relative_error(logits_of(model), logits_of(whole)) < 1e-5

    model = sprat.quantize(
        tiny_llama(num_attention_heads=6, num_key_value_heads=3), group_size=None
    )
    with pytest.raises(ValueError, match="has \\d heads. The degrees that work are 1$"):
        sprat.shard(model, mesh)
    assert isinstance(model.model.layers[0].self_attn.q_proj, sprat.Linear)


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for check in (check_whole_models, check_row_layers, check_experts, check_a_plan_and_refusals):
        check(mesh)
    print(f"checked rank {dist.get_rank()}\n", end="", flush=True)
    dist.destroy_process_group()
