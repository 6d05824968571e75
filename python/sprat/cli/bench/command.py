"""Time sprat's kernels beside torch's own and Humming's, on layers or on a whole model."""

import argparse
import importlib.util
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import sprat
from sprat.cli.bench import plot, report
from sprat.cli.bench.contenders import contenders
from sprat.cli.bench.experts import EXPERTS, time_experts
from sprat.cli.bench.layers import BLOCKS, Shape, time_block
from sprat.cli.bench.model import LLAMA_8B, time_model
from sprat.cli.bench.served import time_served
from sprat.cli.bench.setting import Setting
from sprat.cli.options import add_layer_arguments, device_and_dtype, positive, scheme_of

_DEFAULT_BLOCKS = {"cuda": ["llama-8b", "llama-70b"], "cpu": ["llama-8b"]}
_DEFAULT_TOKENS = {"cuda": [1, 16, 64, 256, 4096], "cpu": [1, 16, 256]}
_MOST_SEQUENCES = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=_block,
        metavar="SHAPE",
        help=f"{', '.join(BLOCKS)}; the experts of {', '.join(EXPERTS)}; or OUTPUTSxINPUTS",
    )
    parser.add_argument("--tokens", nargs="+", type=positive, metavar="M", help="batch sizes")
    add_layer_arguments(parser)
    parser.add_argument("--zero-point", action="store_true", help="time weights with zero points")
    parser.add_argument("--backend", nargs="+", help="back ends to time (default: the one picked)")
    parser.add_argument("--no-peers", action="store_true", help="time no other low-bit kernel")
    parser.add_argument("--json", type=_output_file, metavar="FILE", help="also write the figures")

    parser.add_argument(
        "--plot", type=_plot_file, metavar="FILE", help="draw speed-ups (png, svg, pdf)"
    )
    parser.add_argument(
        "--model",
        help=f"time decode and prefill on random weights: {LLAMA_8B}, a Hub name or a folder",
    )
    parser.add_argument(
        "--vllm",
        nargs="?",
        const={},
        type=_json_object,
        metavar="JSON",
        help="time --model in vLLM, beside its own kernels; JSON has more arguments for vllm.LLM",
    )


def run(options: argparse.Namespace) -> None:
    device, dtype = device_and_dtype(options)
    setting = Setting(scheme_of(options, dtype, options.zero_point), device, dtype)
    default_shapes = [] if options.model else _DEFAULT_BLOCKS[device.type]
    chosen_shapes = options.shapes or [_block(name) for name in default_shapes]
    if options.plot and not chosen_shapes:
        raise ValueError("--plot draws layers, so with --model it needs --shapes too")
    if options.vllm is not None and not options.model:
        raise ValueError("--vllm needs a --model")
    backends = list(dict.fromkeys(options.backend or [_picked_backend(setting)]))
    for backend in backends:
        with sprat.use_backend(backend):
            _picked_backend(setting)  # Refuses now what would fail minutes into the run.
    kernels = contenders(setting, backends, with_peers=not options.no_peers)
    tokens = sorted(set(options.tokens or _DEFAULT_TOKENS[device.type]))
    description = report.describe_run(setting)
    print(", ".join(f"{key}: {value}" for key, value in description.items()))

    torch.manual_seed(0)
    blocks, models = [], []
    for name, shapes in chosen_shapes:
        if name in EXPERTS:
            blocks.append(time_experts(name, tokens, setting, backends, not options.no_peers))
            report.print_block(blocks[-1])
            continue
        ways = {f"{name}, interleaved": replace(setting, is_interleaved=True), name: setting}
        for title in ways if device.type == "cuda" else [name]:
            blocks.append(time_block(title, shapes, tokens, kernels, ways[title]))
            report.print_block(blocks[-1])
    if options.vllm is not None:
        batches = tokens if options.tokens else [m for m in tokens if m <= _MOST_SEQUENCES]
        models = time_served(options.model, setting, batches, options.vllm)
    elif options.model:
        models = time_model(options.model, setting, backends)
    if models:
        report.print_models(models)
    if options.json:
        report.write_json(options.json, setting, blocks, models)
    if options.plot:
        plot.draw(options.plot, f"{options.format} on {description['device']}", blocks)


def _picked_backend(setting: Setting) -> str:
    linear = torch.nn.Linear(256, 256, device=setting.device, dtype=setting.dtype)
    layer = sprat.Linear.from_linear(linear, **setting.options())
    return sprat.explain(layer).backend


def _block(text: str) -> tuple[str, list[Shape]]:
    if text in BLOCKS or text in EXPERTS:
        return text, BLOCKS.get(text, [])
    outputs, times, inputs = text.lower().partition("x")
    if not times:
        names = ", ".join([*BLOCKS, *EXPERTS])
        raise argparse.ArgumentTypeError(f"{text!r} is not {names} or OUTPUTSxINPUTS")
    return text, [(positive(outputs), positive(inputs))]


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from None


def _output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(
            f"cannot write {text}: it is not a file in a folder that exists"
        )
    return path


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} does not end in .png, .svg or .pdf")
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("it needs matplotlib, which is not installed")
    return _output_file(text)
