"""Report what is installed, which kernel runs each format, and how to get what is missing."""

import argparse
import json
import textwrap

from sprat.cli.diagnosis import Facts, diagnose
from sprat.runtime.architectures import Architecture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        nargs="+",
        default=[],
        help="answer for GPUs that this node lacks, such as sm_90 or gfx942",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> None:
    facts = diagnose([Architecture.named(text) for text in options.arch])
    print(json.dumps(facts, indent=2) if options.json else "\n".join(_lines(facts)))


def _vllm_line(vllm: Facts | None) -> str:
    if vllm is None:
        return "vLLM: not installed"
    takes = "takes" if vllm["finds"] and vllm["allows"] else "does not take"
    return f"vLLM: {vllm['version']}, which {takes} --quantization sprat"


def _lines(facts: Facts) -> list[str]:
    torch = facts["torch"]
    gpu_support = (
        f"CUDA {torch['cuda']}"
        if torch["cuda"]
        else f"ROCm {torch['rocm']}"
        if torch["rocm"]
        else "CPU only"
    )
    drivers = [f"{maker} {version}" for maker, version in facts["drivers"].items() if version]
    lines = [
        "sprat {version} in {prefix}".format(**facts["sprat"]),
        f"Python {facts['python']}, torch {torch['version']} ({gpu_support})",
        f"GPU driver: {', '.join(drivers) or 'none'}",
        _vllm_line(facts["vllm"]),
        "",
        "Back ends on this node",
    ]
    for backend in facts["backends"]:
        state = "usable" if backend["usable"] else "not usable"
        lines.append(f"  {backend['name']:10} {state}: {backend['detail']}")
        if backend["library"]:
            holds = " ".join(backend["architectures"])
            lines.append(f"  {'':10} {backend['library']}" + f" ({holds})" * bool(holds))
    for device in facts["devices"]:
        lines += [
            "",
            f"Kernels for {device['device'] or device['architecture']} ({device['name']})",
        ]
        for kernel in dict.fromkeys(device["kernels"].values()):
            formats = ", ".join(name for name, its in device["kernels"].items() if its == kernel)
            lines.append(
                textwrap.fill(
                    f"  {kernel:10} {formats}",
                    100,
                    subsequent_indent=" " * 13,
                    break_on_hyphens=False,
                )
            )
    lines += ["", "Problems" if facts["problems"] else "No problems found."]
    for problem in facts["problems"]:
        lines += [
            f"  - {problem['problem']}",
            *[f"      {problem['remedy']}"] * bool(problem["remedy"]),
        ]
    return lines
