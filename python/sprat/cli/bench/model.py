"""Times a whole transformers model with random weights, before and after quantizing."""

import copy
import time
from dataclasses import dataclass
from typing import Any

import torch

import sprat
from sprat.cli.bench.setting import Setting
from sprat.cli.bench.timing import time_eagerly
from sprat.cli.measures import size_in_bytes, timed_generation
from sprat.formats.elements import dtype_name

LLAMA_8B = "llama-8b"
LLAMA_8B_SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_PREFILL_TOKENS = 2048
_PROMPT_TOKENS, _NEW_TOKENS = 64, 128


@dataclass(frozen=True)
class ModelTiming:
    model: str
    kernel: str
    megabytes: float
    milliseconds: dict[str, float]


@torch.no_grad()
def time_model(name: str, setting: Setting, backends: list[str]) -> list[ModelTiming]:
    import transformers

    if name == LLAMA_8B:
        config = transformers.LlamaConfig(**LLAMA_8B_SHAPE)
    else:
        config = transformers.AutoConfig.from_pretrained(name)
    with setting.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=setting.dtype).eval()

    def timing(kernel: str) -> ModelTiming:
        return ModelTiming(name, kernel, size_in_bytes(model) / 1e6, _time_steps(model))

    timings = [timing(f"torch {dtype_name(setting.dtype)}")]
    sprat.quantize(model, **setting.options(), calibration=False)
    for backend in backends:
        with sprat.use_backend(backend):
            timings.append(timing(f"sprat {backend}"))
    return timings


def _time_steps(model: Any) -> dict[str, float]:
    """`sprat.optimize` gives a float model its graphs too. Only a copy is changed."""
    device, config = model.device, model.config
    tokens = min(_PREFILL_TOKENS, getattr(config, "max_position_embeddings", _PREFILL_TOKENS))
    prompt = torch.randint(config.vocab_size, (1, tokens), device=device)
    context, count = prompt[:, : min(_PROMPT_TOKENS, tokens // 2)], min(_NEW_TOKENS, tokens // 2)
    times = {"a token": 1e3 / timed_generation(model, context, count // 4)[1]}
    model = sprat.optimize(copy.deepcopy(model, {id(p): p for p in model.parameters()}))
    start = time.perf_counter()
    timed_generation(model, context, 4)
    times["first call, optimized"] = 1e3 * (time.perf_counter() - start)
    times["a token, optimized"] = 1e3 / timed_generation(model, context, count)[1]
    prefill = time_eagerly(lambda: model(prompt, use_cache=False, logits_to_keep=1), device)
    return times | {f"prefill of {tokens}": prefill / 1e3}
