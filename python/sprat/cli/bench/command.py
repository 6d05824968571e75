"""Time sprat's kernels beside torch's own, on the layers of a transformer block."""

import argparse
from pathlib import Path

import torch

import sprat
from sprat.cli.bench import report
from sprat.cli.bench.contenders import Setting, contenders
from sprat.cli.bench.layers import BLOCKS, Shape, time_block
from sprat.cli.options import add_layer_arguments, device_and_dtype, positive

_DEFAULT_BLOCKS = {"cuda": ["llama-8b", "llama-70b"], "cpu": ["llama-8b"]}
_DEFAULT_TOKENS = {"cuda": [1, 16, 64, 256, 4096], "cpu": [1, 16, 256]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=_block,
        metavar="SHAPE",
        help=f"{', '.join(BLOCKS)}, or one layer as OUTPUTSxINPUTS",
    )
    parser.add_argument("--tokens", nargs="+", type=positive, metavar="M", help="batch sizes")
    add_layer_arguments(parser)
    parser.add_argument("--zero-point", action="store_true", help="time weights with zero points")
    parser.add_argument("--backend", nargs="+", help="back ends to time (default: the one picked)")
    parser.add_argument("--no-peers", action="store_true", help="time no other int4 kernel")
    parser.add_argument("--json", type=_output_file, metavar="FILE", help="also write the figures")


def run(options: argparse.Namespace) -> None:
    device, dtype = device_and_dtype(options)
    setting = Setting(options.format, options.group_size, options.zero_point, device, dtype)
    backends = options.backend or [_picked_backend(setting)]
    for backend in backends:
        with sprat.use_backend(backend):
            _picked_backend(setting)  # Refuses now what would fail minutes into the run.
    kernels = contenders(setting, list(dict.fromkeys(backends)), peers=not options.no_peers)
    tokens = sorted(set(options.tokens or _DEFAULT_TOKENS[device.type]))
    print(", ".join(f"{key}: {value}" for key, value in report.describe_run(setting).items()))

    torch.manual_seed(0)
    blocks = []
    for name, shapes in options.shapes or map(_block, _DEFAULT_BLOCKS[device.type]):
        blocks.append(time_block(name, shapes, tokens, kernels, setting))
        print(f"\n{report.block_table(blocks[-1])}", flush=True)
    if options.json:
        report.write_json(options.json, setting, blocks)


def _picked_backend(setting: Setting) -> str:
    linear = torch.nn.Linear(256, 256, device=setting.device, dtype=setting.dtype)
    layer = sprat.Linear.from_linear(linear, setting.format, group_size=setting.group_size)
    return sprat.explain(layer).backend


def _block(text: str) -> tuple[str, list[Shape]]:
    if text in BLOCKS:
        return text, BLOCKS[text]
    outputs, times, inputs = text.lower().partition("x")
    if not times:
        raise argparse.ArgumentTypeError(f"{text!r} is not {', '.join(BLOCKS)} or OUTPUTSxINPUTS")
    return text, [(positive(outputs), positive(inputs))]


def _output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(
            f"cannot write {text}: it is not a file in a folder that exists"
        )
    return path
