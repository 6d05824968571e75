"""Quantize a small language model, and compare it with the original."""

import argparse
import itertools
import textwrap
from dataclasses import dataclass
from typing import Any

import torch

import sprat
from sprat.cli import measures
from sprat.cli.options import add_layer_arguments, device_and_dtype, scheme_of
from sprat.cli.sources import open_float_model, open_tokenizer, source_folder
from sprat.cli.tables import print_changes
from sprat.formats.checks import check_pruning
from sprat.nn.recipe import NEED_CALIBRATION

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEFAULT_SHAPE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_NEW_TOKENS = 48


@dataclass(frozen=True)
class _Result:
    figures: dict[str, float]
    text: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=f"a Hub name or a folder (default: {DEFAULT_MODEL})")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    add_layer_arguments(parser)
    method = parser.add_mutually_exclusive_group()
    method.add_argument(
        "--calibrate",
        action="store_true",
        help="run GPTQ or SparseGPT; the default for w4a4, w2a16 and the 2:4 formats",
    )
    method.add_argument("--prune", choices=["magnitude"], help="prune without calibration")


def run(options: argparse.Namespace) -> None:
    device, dtype = device_and_dtype(options)
    # Bad options are refused before anything is downloaded.
    scheme = scheme_of(options, dtype)
    check_pruning(None, scheme, options.prune)
    model, tokenizer = _open_model(options.model, dtype)
    if options.model and tokenizer is None:
        raise ValueError(f"{options.model} has no tokenizer")
    model.to(device).eval()

    print("Running the original...", flush=True)
    results = {"original": _measure(model, tokenizer, options.prompt)}
    calibration: Any = False
    prune = options.prune
    if tokenizer is None:  # Random weights have nothing to lose.
        prune = "magnitude" if scheme.is_sparse else None
    elif options.calibrate or scheme.format in NEED_CALIBRATION or (scheme.is_sparse and not prune):
        calibration = measures.calibration_windows(tokenizer)
    sprat.quantize(model, **scheme.options(), calibration=calibration, prune=prune, progress=True)
    print("Running the quantized model...", flush=True)
    results[options.format] = _measure(sprat.optimize(model), tokenizer, options.prompt)

    if tokenizer is not None:
        print(f"\n> {options.prompt}")
        for name, result in results.items():
            print(textwrap.fill(f"{name}: {result.text}", 88, subsequent_indent="  "))
    before, after = (result.figures for result in results.values())
    print_changes(options.format, before, after)
    print()
    layers = (
        module for module in model.modules() if isinstance(module, sprat.Linear | sprat.Experts)
    )
    for kernel in sorted({str(sprat.explain(layer)) for layer in layers}):
        print(f"Kernel: {kernel}")


def _open_model(name: str | None, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and its tokenizer, or random weights and None if the default cannot be fetched."""
    import transformers

    try:
        folder = source_folder(name or DEFAULT_MODEL)
        model = open_float_model(folder, dtype)
        return model, open_tokenizer(folder, model.config)
    except OSError as error:
        if name is not None:
            raise
        print(f"No network, or the model cannot be fetched: {error}")
        print("Using random weights of the same shape, so there is no text or perplexity.")
    config = transformers.LlamaConfig(**_DEFAULT_SHAPE)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), None


def _measure(model: Any, tokenizer: Any, prompt: str) -> _Result:
    figures = {"size (MB)": measures.size_in_bytes(model) / 1e6}
    if tokenizer is None:
        _, speed = measures.timed_generation(model, torch.arange(16)[None], _NEW_TOKENS)
        return _Result(figures | {"tokens a second": speed})
    generated, speed = measures.timed_generation(model, _encode(tokenizer, prompt), _NEW_TOKENS)
    answer = itertools.takewhile(lambda token: token != tokenizer.eos_token_id, generated)
    perplexity = measures.perplexity(model, measures.sample_windows(tokenizer))
    figures |= {"tokens a second": speed, "perplexity": perplexity}
    return _Result(figures, tokenizer.decode(list(answer)).strip())


def _encode(tokenizer: Any, prompt: str) -> torch.Tensor:
    if tokenizer.chat_template is None:
        ids = tokenizer(prompt)["input_ids"]
    else:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    if not ids:
        raise ValueError("the prompt is empty")
    return torch.tensor([ids])
