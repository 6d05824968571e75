"""Times a model in vLLM, on sprat's kernels and on vLLM's own. Each gets a process to itself."""

import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from sprat.checkpoints.schemes.manifest import METHOD
from sprat.cli.bench.model import LLAMA_8B, LLAMA_8B_SHAPE, ModelTiming
from sprat.cli.bench.setting import Setting
from sprat.cli.measures import size_in_bytes
from sprat.vllm import compat

_PROMPT_TOKENS, _PREFILL_TOKENS, _FIRST_STEPS, _TIMED_STEPS = 64, 4096, 8, 96


def time_served(
    name: str, setting: Setting, batches: list[int], arguments: dict[str, Any]
) -> list[ModelTiming]:
    """`arguments` are more for `vllm.LLM`. A checkpoint that vLLM alone refuses has one row."""
    if compat.installed_version() is None:
        raise ImportError("--vllm needs vLLM, which is not installed")
    timings = []
    with tempfile.TemporaryDirectory() as folder:
        usual = {"model": name, "dtype": setting.dtype, "max_num_seqs": max(batches)}
        if name == LLAMA_8B:
            Path(folder, "config.json").write_text(json.dumps(_gptq_llama(setting)))
            usual |= {"model": folder, "load_format": "dummy"}
        ours = {"quantization": METHOD, "additional_config": {METHOD: setting.options()}}
        for kernel, asked in (("sprat", ours), ("vLLM's own", {})):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    result = process.submit(_time, usual | asked | arguments, batches).result()
                except RuntimeError as error:
                    if asked:
                        raise
                    print(f"vLLM alone cannot run it: {error}")
                else:
                    timings.append(ModelTiming(f"{name} in vLLM", kernel, *result))
    return timings


def _gptq_llama(setting: Setting) -> dict[str, Any]:
    scheme = setting.scheme
    if scheme.format not in ("w4a16", "w8a16"):
        raise ValueError(f"in vLLM, {LLAMA_8B} is a GPTQ model, and so w4a16 or w8a16")
    gptq = {"quant_method": "gptq", "bits": scheme.element.bits, "sym": not scheme.zero_point}
    gptq |= {"group_size": scheme.group_size or -1, "desc_act": False}
    return LLAMA_8B_SHAPE | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": 2 * _PREFILL_TOKENS,
        "quantization_config": gptq | {"modules_in_block_to_quantize": ["_proj"]},
    }


def _time(arguments: dict[str, Any], batches: list[int]) -> tuple[float, dict[str, float]]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    import vllm

    try:
        llm = vllm.LLM(**{"skip_tokenizer_init": True, "enable_prefix_caching": False} | arguments)
    except Exception as error:  # Not all of vLLM's errors can be pickled.
        raise RuntimeError(str(error)) from None
    config = llm.llm_engine.model_config
    if "quantization" not in arguments and config.quantization == METHOD:
        raise RuntimeError("it is sprat's own checkpoint")
    if arguments.get("load_format") == "dummy":
        llm.apply_model(_randomize_codes)

    def seconds(batch: int, prompt: int, steps: int) -> float:
        ids = torch.randint(config.get_vocab_size(), (batch, prompt)).tolist()
        how = vllm.SamplingParams(
            temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False
        )
        times = []
        for _ in range(3):  # The first warms up.
            start = time.perf_counter()
            llm.generate([{"prompt_token_ids": row} for row in ids], how, use_tqdm=False)
            times.append(time.perf_counter() - start)
        return min(times)

    prompt = min(_PROMPT_TOKENS, config.max_model_len // 4)
    steps, prefill = min(_TIMED_STEPS, prompt * 2), min(_PREFILL_TOKENS, config.max_model_len - 1)
    times = {}
    for batch in batches:
        longer = seconds(batch, prompt, _FIRST_STEPS + steps)
        times[f"decode {batch}"] = (longer - seconds(batch, prompt, _FIRST_STEPS)) / steps
    times[f"prefill of {prefill}"] = seconds(1, prefill, 1)
    megabytes = sum(llm.apply_model(size_in_bytes)) / 1e6
    llm.llm_engine.engine_core.shutdown()
    return megabytes, {step: 1e3 * value for step, value in times.items()}


def _randomize_codes(model: torch.nn.Module) -> None:
    """vLLM leaves its own unset, and zeros draw less power."""
    for name, parameter in model.named_parameters():
        if name.endswith(("qweight", "weight_packed")):
            parameter.data.random_(torch.iinfo(parameter.dtype).min, None)
