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
from tiny_models import tiny_mixture
from writers import packed, with_packed_experts, words, write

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


@pytest.mark.parametrize("when", ["built", "loaded"])
def test_experts_that_sprat_cannot_run_go_to_vllm(when, tmp_path, monkeypatch):
    def symmetric(_, weight):
        weight.zeros[:], weight.scales = 8, weight.scales.abs()

    if when == "built":
        monkeypatch.setattr("sprat.vllm.experts_method.obstacle", lambda _: "a new activation")
    else:
        monkeypatch.setattr("sprat.vllm.experts_receiver.best_backend", lambda *_: "reference")
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32}
    model = tiny_mixture("qwen3_moe", **sizes)
    tensors = packed(model, lambda weight: weight.gptq(1), {"self_attn": 4}, symmetric=True)
    tensors = with_packed_experts(tensors, model, lambda weight: weight.gptq(1), edit=symmetric)
    write(tmp_path, model, tensors, SYMMETRIC)
    with sprats_log() as lines, engine(tmp_path, quantization="sprat") as llm:
        assert len(layers_of(model_in(llm))) == 4 and error_against(model, llm) < 4 * SAME
    assert sum("experts" in line and "vLLM's" in line for line in lines) == 1


def test_a_layer_that_sprat_has_no_kernel_for_goes_to_vllm(tmp_path, monkeypatch):
    def best_backend(spec, *_):
        return "reference" if spec.in_features == 128 else "cuda"

    monkeypatch.setattr("sprat.vllm.receiver.best_backend", best_backend)
    model = llama(intermediate_size=256)
    write(tmp_path, model, packed(model, lambda w: w.gptq(1), symmetric=True), SYMMETRIC)
    with sprats_log() as lines, engine(tmp_path, quantization="sprat") as llm:
        assert len(layers_of(model_in(llm))) == 2 and error_against(model.float(), llm) < SAME
    assert sum("leaves some layers to vLLM's" in line for line in lines) == 1
