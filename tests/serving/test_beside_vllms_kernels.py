"""What needs vLLM's own kernels, and so a GPU."""

import pytest
import torch
import transformers
import vllm

import sprat
from engines import ON_GPU, SAME, engine, error_against, llama, model_in, sprats_log
from sprat.formats.bits import unpack_bits
from test_other_tools import layers_of
from test_published import GPTQ
from tiny_models import tiny_model
from writers import Weight, packed, words, write

pytestmark = pytest.mark.skipif(not ON_GPU, reason="no GPU")
SYMMETRIC = GPTQ | {"sym": True, "desc_act": False, "format": "gptq"}
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, in a village by the sea,",
    "The three laws of motion are",
    "To make bread, first",
    "In 1969, the first people",
    "A prime number is",
    "Dear committee, I am writing to",
]
NEAR_TIE = 0.05  # Between log-probabilities. fp16 holds a logit of 20 to 0.016.


def save_as_gptq(model, folder):
    sprat.quantize(model, group_size=64, zero_point=False)
    tensors = {name: t.clone() for name, t in model.state_dict().items() if "_proj" not in name}
    for name, layer in layers_of(model).items():
        parts = layer.quantized_weight().tensors
        scales = parts["weight_scale"].T
        tensors[f"{name}.qweight"] = words(unpack_bits(parts["weight"], 4, layer.in_features), 4).T
        tensors[f"{name}.qzeros"] = words(torch.full(scales.shape, 7), 4)
        tensors[f"{name}.g_idx"] = torch.arange(layer.in_features).int() // 64
        tensors[f"{name}.scales"] = scales
    write(folder, model, tensors, SYMMETRIC | {"group_size": 64})


def test_real_weights_give_marlins_tokens_but_for_near_ties(
    real_model_folder, tmp_path, monkeypatch
):
    kind = transformers.AutoModelForCausalLM
    save_as_gptq(kind.from_pretrained(real_model_folder, dtype=torch.float16), tmp_path)
    ids = transformers.AutoTokenizer.from_pretrained(real_model_folder)(PROMPTS).input_ids
    how = vllm.SamplingParams(
        temperature=0, max_tokens=48, ignore_eos=True, logprobs=2, detokenize=False
    )
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "MacheteLinearKernel")
    outputs, kernels = [], []
    for asked in ({}, {"quantization": "sprat"}):
        with engine(tmp_path, enforce_eager=False, **asked) as llm:
            assert (
                llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
            )
            method = model_in(llm).model.layers[0].mlp.down_proj.quant_method
            kernels.append(type(getattr(method, "kernel", method)).__name__)
            outputs.append(llm.generate([{"prompt_token_ids": row} for row in ids], how))
        torch.compiler.reset()
    assert kernels == ["MarlinLinearKernel", "SpratLinearMethod"]
    alike = 0
    for theirs, ours in zip(*([o.outputs[0] for o in run] for run in outputs), strict=True):
        for first, second, best in zip(
            theirs.token_ids, ours.token_ids, theirs.logprobs, strict=True
        ):
            if first != second:
                assert best[first].logprob - best[second].logprob < NEAR_TIE
                break
            alike += 1
    print(f"{alike} of {48 * len(PROMPTS)} tokens came before a near-tie")
    assert alike > 24 * len(PROMPTS)


def test_experts_go_to_vllm_and_the_other_layers_do_not(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32}
    model = tiny_model("causal", "qwen3_moe", torch.float16, **sizes, num_hidden_layers=1)
    tensors = packed(model, lambda weight: weight.gptq(1), {"self_attn": 4}, symmetric=True)
    experts, prefix = model.model.layers[0].mlp.experts, "model.layers.0.mlp.experts"
    del tensors[f"{prefix}.gate_up_proj"], tensors[f"{prefix}.down_proj"]
    for expert, (gate_up, down) in enumerate(
        zip(experts.gate_up_proj, experts.down_proj, strict=True)
    ):
        for name, values in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            weight = Weight(128, 128, group_size=32)
            weight.zeros[:], weight.scales = 8, weight.scales.abs() / 32
            values.data.copy_(weight.values())
            parts = weight.gptq(1)[1]
            tensors |= {f"{prefix}.{expert}.{name}_proj.{part}": parts[part] for part in parts}
    write(tmp_path, model, tensors, SYMMETRIC)
    with sprats_log() as lines, engine(tmp_path, quantization="sprat") as llm:
        assert len(layers_of(model_in(llm))) == 2 and error_against(model.float(), llm) < 4 * SAME
    assert sum("no kernel for experts, so vLLM's" in line for line in lines) == 1


def test_a_layer_that_sprat_has_no_kernel_for_goes_to_vllm(tmp_path, monkeypatch):
    def best_backend(spec, *_):
        return "reference" if spec.in_features == 128 else "cuda"

    monkeypatch.setattr("sprat.vllm.receiver.best_backend", best_backend)
    model = llama(intermediate_size=256)
    write(tmp_path, model, packed(model, lambda w: w.gptq(1), symmetric=True), SYMMETRIC)
    with sprats_log() as lines, engine(tmp_path, quantization="sprat") as llm:
        assert len(layers_of(model_in(llm))) == 2 and error_against(model.float(), llm) < SAME
    assert sum("leaves some layers to vLLM's" in line for line in lines) == 1
