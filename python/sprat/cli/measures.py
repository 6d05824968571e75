"""Size, speed and quality of a transformers language model."""

import itertools
import math
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import torch

_WINDOWS, _WINDOW_TOKENS = 4, 512
_CALIBRATION_WINDOWS = 32
_SAME_PARAGRAPH = 40  # Characters at its start.


def size_in_bytes(model: torch.nn.Module) -> int:
    return sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers()))


def sample_windows(tokenizer: Any) -> torch.Tensor:
    """English that every Python has: the start of its own language reference."""
    return _windows(tokenizer, "\n".join(topics.values()), _WINDOWS)


def calibration_windows(tokenizer: Any) -> torch.Tensor:
    """More of it, with none of the sample's paragraphs. The reference repeats many."""
    sample = tokenizer.decode(sample_windows(tokenizer).flatten())
    paragraphs = dict.fromkeys("\n".join(topics.values()).split("\n\n"))
    unseen = (text for text in paragraphs if text.strip()[:_SAME_PARAGRAPH] not in sample)
    return _windows(tokenizer, "\n\n".join(unseen), _CALIBRATION_WINDOWS)


def _windows(tokenizer: Any, text: str, count: int) -> torch.Tensor:
    needed = count * _WINDOW_TOKENS
    ids = tokenizer(text[: 16 * needed], add_special_tokens=False, verbose=False)["input_ids"]
    return torch.tensor(ids[:needed]).view(count, _WINDOW_TOKENS)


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
