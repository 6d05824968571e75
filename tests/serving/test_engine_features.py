"""Compilation, adapters, the server, and a vLLM whose user has not asked for sprat."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request

import safetensors.torch
import torch
import transformers
import vllm.envs
from vllm.lora.request import LoRARequest

import sprat
from engines import DEVICE, DTYPE, OPTIONS, SAME, engine, error_against, llama, model_in
from sprat.runtime.invariance import invariance
from sprat.vllm import compat
from support import float_layer, run_python
from test_other_tools import FIXTURES, layers_of
from test_published import GPTQ, gptq
from writers import packed, write


def test_a_compiled_graph_is_never_reused_for_other_layers(tmp_path):
    """The config is the same for both: only the tensors show that zero points are needed."""
    for symmetric in (True, False):
        model = llama(num_hidden_layers=1)
        write(tmp_path, model, packed(model, gptq, symmetric=symmetric), GPTQ)
        with engine(tmp_path, quantization="sprat", enforce_eager=False) as llm:
            assert error_against(model.float(), llm) < SAME
        torch.compiler.reset()


def test_gates_are_fused_and_batch_invariance_follows_vllms_switch(tmp_path, monkeypatch):
    sprat.save(model := sprat.quantize(llama()), tmp_path)
    # vLLM's own switch would also start its GPU kernels.
    monkeypatch.setattr(compat, "is_batch_invariant", lambda: True)
    monkeypatch.setenv("SPRAT_BATCH_INVARIANT", "0")
    monkeypatch.setattr(invariance, "plan", 0)
    with engine(tmp_path) as llm:
        mlp = model_in(llm).model.layers[0].mlp
        assert isinstance([*mlp.act_fn.modules()][-1], torch.nn.Identity) and invariance.plan
        ours = model.to(DEVICE).model.layers[0].mlp
        both = torch.cat([ours.gate_proj.dequantize(), ours.up_proj.dequantize()])
        assert torch.equal(mlp.gate_up_proj.weight, both)
        assert error_against(model, llm) < SAME


def test_vllms_switch_is_read(monkeypatch):
    vllm.envs.disable_envs_cache()
    assert not compat.is_batch_invariant()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert compat.is_batch_invariant()


def test_lora_adapters(tmp_path):
    sprat.save(model := sprat.quantize(llama()), tmp_path / "model")
    targets, tensors = ["q_proj", "v_proj", "up_proj", "down_proj"], {}
    adapted = sprat.load(tmp_path / "model", dtype=torch.float32)
    for name, layer in layers_of(adapted).items():
        if name.endswith(tuple(targets)):
            a, b = torch.randn(8, layer.in_features) / 8, torch.randn(layer.out_features, 8) / 8
            adapted.set_submodule(name, float_layer(layer.dequantize() + b @ a))
            tensors |= {
                f"base_model.model.{name}.lora_{k}.weight": t for k, t in {"A": a, "B": b}.items()
            }
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with engine(tmp_path / "model", enable_lora=True, max_lora_rank=8) as llm:
        assert error_against(model.to(DEVICE), llm) < SAME
        assert error_against(adapted, llm, lora_request=LoRARequest("a", 1, str(tmp_path))) < SAME


def post(url, body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def test_the_server_gives_the_greedy_tokens_of_transformers(real_model_folder, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = OPTIONS | {
        "host": "127.0.0.1",
        "port": port,
        "dtype": str(DTYPE).removeprefix("torch."),
    }
    flags = [f"--{k}={json.dumps(v) if isinstance(v, dict) else v}" for k, v in options.items()]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        real_model_folder,
        *flags,
    ]
    command += [
        "--quantization",
        "sprat",
        "--additional-config.sprat.group_size=64",
        "--enforce-eager",
    ]
    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                real_model_folder, dtype=DTYPE
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(real_model_folder)
            prompt = "The capital of France is Paris. The capital of Italy is"
            ids = tokenizer(prompt, return_tensors="pt").input_ids.to(DEVICE)
            sprat.quantize(model.to(DEVICE), group_size=64)
            expected = model.generate(ids, do_sample=False, max_new_tokens=24)[0, ids.shape[1] :]
            deadline = time.monotonic() + 400
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            body = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "return_token_ids": True}
            (choice,) = post(f"http://127.0.0.1:{port}/v1/completions", body)["choices"]
        finally:
            server.terminate()
    assert choice["token_ids"] == expected.tolist() and "Rome" in choice["text"]
    assert "sprat runs 120 layers: w4a16 on" in log.read_text()


UNASKED = """
import sys, torch, vllm
from vllm.config import ModelConfig
from vllm.plugins import load_general_plugins

if sys.argv[2:]:
    from sprat.vllm import compat
    compat.installed_version = lambda: sys.argv[2]
load_general_plugins()
assert "libsprat" not in open("/proc/self/maps").read() and not torch.cuda.is_initialized()
assert "sprat.vllm.method" not in sys.modules
for case, name in (("unasked:", None), ("asked:", "sprat")):
    print(case, ModelConfig(sys.argv[1], skip_tokenizer_init=True, quantization=name).quantization)
"""


def test_nothing_changes_until_sprat_is_asked_for():
    output = run_python("-c", UNASKED, FIXTURES / "ct-w4a16", PYTHONPATH=os.environ["PYTHONPATH"])
    assert "unasked: compressed-tensors" in output.stdout and "\nasked: sprat" in output.stdout


def test_an_old_vllm_is_named_only_to_those_who_ask():
    arguments = ("-c", UNASKED, FIXTURES / "ct-w4a16", "0.11.2")
    output = run_python(*arguments, check=False, PYTHONPATH=os.environ["PYTHONPATH"])
    assert "unasked: compressed-tensors" in output.stdout
    assert "and this is 0.11.2; upgrade vLLM" in output.stderr


def test_a_float_model_is_left_alone(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    with engine(tmp_path) as llm:
        assert not layers_of(model_in(llm))
        assert error_against(model.to(DEVICE), llm) < SAME
