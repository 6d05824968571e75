"""Size, speed and quality of a transformers language model."""

import itertools
import math
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import torch

_WINDOWS, _WINDOW_TOKENS = 4, 512


def size_in_bytes(model: torch.nn.Module) -> int:
    return sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers()))


def sample_windows(tokenizer: Any) -> torch.Tensor:
    """English that every Python has: the start of its own language reference."""
    needed = _WINDOWS * _WINDOW_TOKENS
    text = "\n".join(topics.values())[: 16 * needed]
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:needed]
    return torch.tensor(ids).view(_WINDOWS, _WINDOW_TOKENS)


@torch.inference_mode()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [float(model(ids, labels=ids).loss) for ids in windows.to(model.device).split(1)]
    return math.exp(sum(losses) / len(losses))


@torch.inference_mode()
def timed_generation(model: Any, prompt: torch.Tensor, tokens: int) -> tuple[list[int], float]:
    """Exactly `tokens` greedy tokens, and how many came each second after the first."""
    output = model(prompt.to(model.device), use_cache=True)
    generated = [int(output.logits[0, -1].argmax())]
    seconds = []
    for _ in range(tokens - 1):
        start = time.perf_counter()
        last = torch.tensor([generated[-1:]], device=model.device)
        output = model(last, past_key_values=output.past_key_values, use_cache=True)
        generated.append(int(output.logits[0, -1].argmax()))
        seconds.append(time.perf_counter() - start)
    return generated, 1 / statistics.median(seconds)
