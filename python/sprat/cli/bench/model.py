"""Times a whole transformers model with random weights, before and after quantizing."""

from dataclasses import dataclass
from typing import Any

import torch

import sprat
from sprat.cli.bench.setting import Setting
from sprat.cli.bench.timing import time_eagerly, time_graph
from sprat.cli.measures import size_in_bytes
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
# Decoding starts half way through a static cache, which leaves room for every timed step.
_CACHE_TOKENS = 256


@dataclass(frozen=True)
class ModelTiming:
    model: str
    kernel: str
    megabytes: float
    milliseconds: dict[str, float]


@torch.inference_mode()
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
    import transformers

    device, config = model.device, model.config
    tokens = min(_PREFILL_TOKENS, getattr(config, "max_position_embeddings", _PREFILL_TOKENS))
    prompt = torch.randint(config.vocab_size, (1, tokens), device=device)
    context = prompt[:, : min(_CACHE_TOKENS, tokens) // 2]
    position = torch.tensor([[context.shape[1]]], device=device)
    cache = transformers.StaticCache(config=config, max_cache_len=_CACHE_TOKENS)
    model(context, past_key_values=cache)

    def decode() -> None:
        model(prompt[:, :1], past_key_values=cache, position_ids=position)

    def prefill() -> None:
        model(prompt, use_cache=False, logits_to_keep=1)

    times = {"decode, eager": time_eagerly(decode, device)}
    if device.type == "cuda":
        times["decode, CUDA graph"] = time_graph(decode)
    times[f"prefill of {tokens}"] = time_eagerly(prefill, device)
    return {step: microseconds / 1e3 for step, microseconds in times.items()}
