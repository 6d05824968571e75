"""Timings as a table, as JSON and as a plot."""

import dataclasses
import json
import platform
from pathlib import Path

import torch

import sprat
from sprat.cli.bench.contenders import Setting
from sprat.cli.bench.layers import Timing
from sprat.cli.table import format_table
from sprat.formats.elements import dtype_name


def describe_run(setting: Setting) -> dict[str, object]:
    on_gpu = setting.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(setting.device) if on_gpu else _processor(),
        "torch": torch.__version__,
        "sprat": sprat.__version__,
        "format": setting.format,
        "group_size": setting.group_size,
        "zero_point": setting.zero_point,
        "dtype": dtype_name(setting.dtype),
    }


def block_table(timings: list[Timing]) -> str:
    """For one block: a row for each kernel, and a column for each number of tokens."""
    rows = _by_kernel(timings)
    header = [f"{timings[0].block}, µs; tokens:", *(str(t.tokens) for t in rows[timings[0].kernel])]
    body = [[name, *(f"{t.microseconds:.1f}" for t in row)] for name, row in rows.items()]
    return format_table([header, *body])


def write_json(path: Path, setting: Setting, blocks: list[list[Timing]]) -> None:
    timings = [dataclasses.asdict(timing) for block in blocks for timing in block]
    path.write_text(json.dumps({**describe_run(setting), "timings": timings}, indent=1) + "\n")


def _by_kernel(timings: list[Timing]) -> dict[str, list[Timing]]:
    rows: dict[str, list[Timing]] = {}
    for timing in timings:
        rows.setdefault(timing.kernel, []).append(timing)
    return rows


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"
