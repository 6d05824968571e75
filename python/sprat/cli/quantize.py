"""Quantize a transformers model, and save it."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch

import sprat
from sprat.checkpoints.publishing import publishing
from sprat.cli import measures
from sprat.cli.options import add_layer_arguments, device_of, dtype_of, positive, scheme_of
from sprat.cli.sources import open_float_model
from sprat.cli.table import format_changes
from sprat.nn.float_layers import check_pruning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    add_layer_arguments(parser, default_dtype="the model's own")
    parser.add_argument(
        "--zero-point", action=argparse.BooleanOptionalAction, help="default: the format's"
    )
    parser.add_argument(
        "--skip",
        action="append",
        metavar="NAME",
        help="a module to leave in float; may be repeated (default: the output head)",
    )
    method = parser.add_mutually_exclusive_group()
    method.add_argument(
        "--calibration", type=Path, metavar="FILE", help="UTF-8 text, to run GPTQ or SparseGPT on"
    )
    method.add_argument("--prune", choices=["magnitude"], help="prune without calibration")
    parser.add_argument(
        "--calibration-windows",
        type=positive,
        default=128,
        metavar="N",
        help=f"use at most N runs of {measures.WINDOW_TOKENS} tokens of it (default: 128)",
    )
    parser.add_argument("--no-perplexity", action="store_true", help="do not measure it")
    parser.add_argument("--overwrite", action="store_true", help="allow an OUT that is not empty")


def run(options: argparse.Namespace) -> None:
    # All that can be refused is, before the slow part.
    device, dtype, out = device_of(options), dtype_of(options), options.out.expanduser()
    check_pruning(None, scheme_of(options, torch.bfloat16, options.zero_point), options.prune)
    _check_destination(out, options)
    text = _read_text(options.calibration) if options.calibration else None

    model, tokenizer = open_float_model(options.model, dtype)
    model.to(device).eval()
    calibration = None
    if text is not None:
        if tokenizer is None:
            raise ValueError(f"{options.model} has no tokenizer, so it cannot be given text")
        calibration = measures.windows_of(
            tokenizer, text, options.calibration_windows, measures.window_for(model)
        )
    scored = not options.no_perplexity and tokenizer is not None and measures.is_causal(model)
    before = _measure(model, tokenizer if scored else None)
    sprat.quantize(
        model,
        **scheme_of(options, model.dtype, options.zero_point).options(),
        skip=options.skip,
        calibration=calibration,
        prune=options.prune,
        progress=True,
    )
    with publishing(out) as staging:
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        sprat.save(model, staging)
    print(f"Saved {out}" + ("" if tokenizer else ", with no tokenizer: the model has none"))
    after = _measure(model, tokenizer if scored else None)
    print(f"\n{format_changes(options.format, before, after)}")
    if not scored and not options.no_perplexity:
        print("Perplexity is measured only for causal language models that have a tokenizer.")


def _check_destination(out: Path, options: argparse.Namespace) -> None:
    source = Path(options.model).expanduser()
    if out.exists() and source.exists() and out.samefile(source):
        raise ValueError(f"{out} is the model itself, whose float weights would be lost")
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, not a folder")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest} is not writable")
    if nearest == out and any(out.iterdir()) and not options.overwrite:
        raise FileExistsError(f"{out} is not empty; give --overwrite to replace the model in it")


def _read_text(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def _measure(model: Any, tokenizer: Any) -> dict[str, float]:
    figures = {"size (MB)": measures.size_in_bytes(model) / 1e6}
    if tokenizer is not None:
        print("Measuring perplexity...", flush=True)
        windows = measures.sample_windows(tokenizer, measures.window_for(model))
        figures["perplexity"] = measures.perplexity(model, windows)
    return figures
