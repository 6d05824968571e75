"""Timings as tables and as JSON."""

import dataclasses
import json
import platform
from pathlib import Path

import torch

import sprat
from sprat.cli.bench.layers import Timing, by_kernel
from sprat.cli.bench.model import ModelTiming
from sprat.cli.bench.setting import Setting
from sprat.cli.tables import print_table
from sprat.formats.elements import dtype_name


def describe_run(setting: Setting) -> dict[str, object]:
    on_gpu = setting.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(setting.device) if on_gpu else _processor(),
        "torch": torch.__version__,
        "sprat": sprat.__version__,
        **setting.scheme.options(),
        "dtype": dtype_name(setting.dtype),
    }


def print_block(timings: list[Timing]) -> None:
    """For one block: a row for each kernel, and a column for each number of tokens."""
    rows = by_kernel(timings)
    header = [f"{timings[0].block}, µs; tokens:", *(str(t.tokens) for t in rows[timings[0].kernel])]
    body = [[name, *(f"{t.microseconds:.1f}" for t in row)] for name, row in rows.items()]
    print_table(header, body)


def print_models(timings: list[ModelTiming]) -> None:
    header = [f"{timings[0].model}, ms", *timings[0].milliseconds, "size (MB)"]
    body = [
        [t.kernel, *(f"{ms:.2f}" for ms in t.milliseconds.values()), f"{t.megabytes:.0f}"]
        for t in timings
    ]
    print_table(header, body)


def write_json(
    path: Path, setting: Setting, blocks: list[list[Timing]], models: list[ModelTiming]
) -> None:
    document = {
        **describe_run(setting),
        "timings": [dataclasses.asdict(timing) for block in blocks for timing in block],
        "models": [dataclasses.asdict(timing) for timing in models],
    }
    path.write_text(json.dumps(document, indent=1) + "\n")


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"
