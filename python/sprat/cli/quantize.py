"""Quantize a transformers model, and save it."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch

import sprat
from sprat.checkpoints.publishing import WORK_FOLDER, publishing
from sprat.cli import measures, other_files, texts
from sprat.cli.options import add_layer_arguments, device_of, dtype_of, positive, scheme_of
from sprat.cli.sources import open_float_model, open_tokenizer, source_folder
from sprat.cli.tables import print_changes
from sprat.formats.checks import check_pruning
from sprat.integrations.save import SHARD_SIZE, write
from sprat.nn.tables import table_scheme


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
    table_scheme(options.embeddings, options.format, {})
    samples = texts.read_samples(options.calibration) if options.calibration else None
    source = source_folder(options.model)
    _check_destination(source, out, options.overwrite)

    model = open_float_model(source, dtype, options.drop).to(device)
    scored = not options.no_perplexity and measures.is_causal(model)
    tokenizer = open_tokenizer(source, model.config) if scored or samples is not None else None
    scored, calibration = scored and tokenizer is not None, None
    if samples is not None:
        if tokenizer is None:
            raise ValueError(f"{options.model} has no tokenizer, so it cannot be given text")
        text, window = texts.text_of(samples, tokenizer), measures.window_for(model)
        calibration = measures.windows_of(tokenizer, text, options.calibration_windows, window)
    before = _measure(model, tokenizer if scored else None)
    sprat.quantize(
        model,
        **scheme_of(options, model.dtype, options.zero_point).options(),
        skip=options.skip,
        embeddings=options.embeddings,
        calibration=calibration,
        prune=options.prune,
        progress=True,
    )
    copied = other_files.files_to_copy(source, out)
    with publishing(out, other_files.files_of_earlier_model) as staging:
        notes = {other_files.COPIED_KEY: [*map(str, copied)]}
        write(model, staging, notes=notes, max_shard_size=SHARD_SIZE)
        other_files.copy_files(source, copied, staging)
    print(f"Saved {out}")
    print_changes(options.format, before, _measure(model, tokenizer if scored else None))
    if not scored and not options.no_perplexity:
        print("Perplexity is measured only for causal language models that have a tokenizer.")


def _check_destination(source: Path, out: Path, overwrite: bool) -> None:
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, not a folder")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest} is not writable")
    other_files.check_source_is_safe(source, out)
    is_taken = any(path.exists() and path.name != WORK_FOLDER for path in out.glob("*"))
    if is_taken and not overwrite:
        raise FileExistsError(f"{out} is not empty; give --overwrite to replace the model in it")


def _measure(model: Any, tokenizer: Any) -> dict[str, float]:
    figures = {"size (MB)": measures.size_in_bytes(model) / 1e6}
    if tokenizer is not None:
        print("Measuring perplexity...", flush=True)
        windows = measures.sample_windows(tokenizer, measures.window_for(model))
        figures["perplexity"] = measures.perplexity(model, windows)
    return figures
