"""Size, speed and quality of a transformers language model."""

import itertools
import math
import statistics
import time
import types
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F

WINDOW_TOKENS = 512
_WINDOWS = 4
_CALIBRATION_WINDOWS = 32
_LOSS_TOKENS = 32
_SAME_PARAGRAPH = 40  # Characters at its start.


def size_in_bytes(model: torch.nn.Module) -> int:
    return sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers()))


def is_causal(model: Any) -> bool:
    return type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))


def window_for(model: Any) -> int:
    return min(WINDOW_TOKENS, getattr(model.config, "max_position_embeddings", WINDOW_TOKENS))


def sample_windows(tokenizer: Any, tokens: int = WINDOW_TOKENS) -> torch.Tensor:
    """English that every Python has: the start of its own language reference."""
    return windows_of(tokenizer, "\n".join(topics.values()), _WINDOWS, tokens)


def calibration_windows(tokenizer: Any) -> torch.Tensor:
    """More of it, with none of the sample's paragraphs. The reference repeats many."""
    sample = tokenizer.decode(sample_windows(tokenizer).flatten())
    paragraphs = dict.fromkeys("\n".join(topics.values()).split("\n\n"))
    unseen = (text for text in paragraphs if text.strip()[:_SAME_PARAGRAPH] not in sample)
    return windows_of(tokenizer, "\n\n".join(unseen), _CALIBRATION_WINDOWS, WINDOW_TOKENS)


def windows_of(tokenizer: Any, text: str, count: int, tokens: int) -> torch.Tensor:
    """The first `count` runs of `tokens`, or as many as the text has."""
    needed = count * tokens
    ids = tokenizer(text[: 16 * needed], add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < tokens:
        raise ValueError(f"the text has {len(ids)} tokens, and at least {tokens} are needed")
    return torch.tensor(ids[:needed]).unfold(0, tokens, tokens)


def perplexity(model: Any, windows: torch.Tensor) -> float:
    return math.exp(statistics.mean(loss_of(model, window) for window in windows))


@torch.no_grad()
def loss_of(model: Any, window: torch.Tensor) -> float:
    """A few tokens at a time, since all of the logits in fp32 could outweigh a block."""
    ids = window.to(model.device)
    logits = model(ids[None], use_cache=False).logits[0, :-1]
    pairs = zip(logits.split(_LOSS_TOKENS), ids[1:].split(_LOSS_TOKENS), strict=True)
    return sum(float(F.cross_entropy(x.float(), y, reduction="sum")) for x, y in pairs) / len(
        logits
    )


def timed_generation(model: Any, prompt: torch.Tensor, tokens: int) -> tuple[list[int], float]:
    """Exactly `tokens` greedy tokens, and the median of how many came each second."""
    times: list[float] = []
    clock = types.SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    prompt = prompt.to(model.device)
    settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
    ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **settings)
    seconds = (later - earlier for earlier, later in itertools.pairwise(times[1:]))
    return ids[0, prompt.shape[1] :].tolist(), 1 / statistics.median(seconds)
