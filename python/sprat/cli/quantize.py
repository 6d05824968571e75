"""Quantize a transformers model, and save it."""

import argparse
import functools
import hashlib
import math
import statistics
from pathlib import Path
from typing import Any

import torch

import sprat
from sprat.checkpoints.folders import CONFIG_FILE, weight_files
from sprat.checkpoints.publishing import publishing
from sprat.cli import measures, other_files, texts
from sprat.cli.options import add_layer_arguments, device_of, dtype_of, formats_of, positive
from sprat.cli.resuming import work_folder
from sprat.cli.sources import open_float_checkpoint, open_tokenizer, source_folder
from sprat.cli.tables import print_changes
from sprat.integrations.load import naming
from sprat.integrations.paging import PagedModel
from sprat.nn.recipe import Recipe
from sprat.streaming import Streaming

_FORMAT_OPTIONS = ("group_size", "zero_point", "element", "input_element")
_RECIPE_OPTIONS = ("skip", "embeddings", "prune", "rotate", "smooth")
_DECISIVE_OPTIONS = (*_FORMAT_OPTIONS, *_RECIPE_OPTIONS, "format", "dtype", "drop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    add_layer_arguments(parser, default_dtype="the model's own", by_name=True)
    parser.add_argument(
        "--zero-point", action=argparse.BooleanOptionalAction, help="default: the format's"
    )
    parser.add_argument(
        "--skip",
        action="append",
        metavar="NAME",
        help="a module to leave in float, as heads and routers are; may be repeated",
    )
    parser.add_argument(
        "--embeddings",
        choices=sprat.formats(),
        default=False,
        metavar="FORMAT",
        help="quantize the embeddings too, and a head that is tied to them",
    )
    parser.add_argument(
        "--drop",
        action="append",
        default=[],
        metavar="NAME",
        help="tensors of MODEL that its class has no place for; may be repeated",
    )
    method = parser.add_mutually_exclusive_group()
    method.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="text or JSONL, to run GPTQ or SparseGPT on",
    )
    method.add_argument("--prune", choices=["magnitude"], help="prune without calibration")
    method.add_argument(
        "--no-calibration", action="store_true", help="even in a format that asks for it"
    )
    parser.add_argument(
        "--rotate", action=argparse.BooleanOptionalAction, help="default: in w4a4 and mxfp4"
    )
    parser.add_argument(
        "--smooth",
        action=argparse.BooleanOptionalAction,
        help="rescale channels while calibrating (default: in w8a8, and with 4 bits or fewer)",
    )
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
    device, out = device_of(options), options.out.expanduser()
    settings = {name: getattr(options, name) for name in _FORMAT_OPTIONS}
    choices = {name: getattr(options, name) for name in _RECIPE_OPTIONS}
    recipe = Recipe(formats_of(options), settings, **choices)
    if options.smooth and not options.calibration:
        raise ValueError("--smooth needs --calibration")
    if not (options.calibration or options.no_calibration):
        recipe.ask_for_calibration("Give --calibration a file of text", "--no-calibration")
    samples = texts.read_samples(options.calibration) if options.calibration else None
    source = source_folder(options.model)
    other_files.check_destination(source, out, options.overwrite)

    checkpoint = open_float_checkpoint(source, options.drop)
    with naming(source):
        paged = PagedModel(checkpoint, device, dtype_of(options))
    model = paged.model
    scored = not options.no_perplexity and measures.is_causal(model)
    tokenizer = open_tokenizer(source, model.config) if scored or samples is not None else None
    scored, calibration = scored and tokenizer is not None, None
    if samples is not None:
        if tokenizer is None:
            raise ValueError(f"{options.model} has no tokenizer, so it cannot be given text")
        text, window = texts.text_of(samples, tokenizer), measures.window_for(model)
        calibration = measures.windows_of(tokenizer, text, options.calibration_windows, window)
    streaming = Streaming(paged, recipe)
    before = _measure(streaming, model, tokenizer if scored else None)
    fingerprint = _fingerprint(options, source, calibration)
    with work_folder(out, fingerprint, is_costly=calibration is not None) as work:
        streaming.quantize(work, calibration)
        copied = other_files.files_to_copy(source, out)
        with publishing(out, other_files.files_of_earlier_model) as staging:
            streaming.write(staging, {other_files.COPIED_KEY: [*map(str, copied)]})
            other_files.copy_files(source, copied, staging)
        print(f"Saved {out}")
        after = _measure(streaming, model, tokenizer if scored else None)
    print_changes(str(recipe), before, after)
    if not scored and not options.no_perplexity:
        print("Perplexity is measured only for causal language models that have a tokenizer.")


def _fingerprint(options: argparse.Namespace, source: Path, windows: torch.Tensor | None) -> str:
    """Of all that decides a block's codes."""
    paths = [source / CONFIG_FILE, *weight_files(source)]
    files = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in paths]
    given = [getattr(options, name) for name in _DECISIVE_OPTIONS]
    tokens = None if windows is None else windows.tolist()
    return hashlib.sha256(repr((sprat.__version__, files, given, tokens)).encode()).hexdigest()


def _measure(streaming: Streaming, model: Any, tokenizer: Any) -> dict[str, float]:
    figures = {"size (MB)": measures.size_in_bytes(model) / 1e6}
    if tokenizer is not None:
        windows = measures.sample_windows(tokenizer, measures.window_for(model))
        functions = [functools.partial(measures.loss_of, model, window) for window in windows]
        losses = streaming.run(functions, "Measuring perplexity")
        figures["perplexity"] = math.exp(statistics.mean(losses))
    return figures
