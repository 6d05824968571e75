"""The facts that `sprat doctor` reports, as its JSON has them."""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

import sprat
from sprat.cli.installation import install_command
from sprat.formats.scheme import Scheme
from sprat.formats.spec import WeightSpec
from sprat.runtime.architectures import Architecture
from sprat.runtime.backends import NATIVE_BACKENDS, REFERENCE, load_backend, status_on
from sprat.runtime.libraries import find_library
from sprat.runtime.selection import best_backend
from sprat.vllm import compat

Facts = dict[str, Any]


def diagnose(elsewhere: list[Architecture]) -> Facts:
    """Of this node's devices or, if any are given, of GPUs on other nodes."""
    drivers = {maker: _driver_version(maker) for maker in ("nvidia", "amdgpu")}
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if elsewhere:
        devices = [_predicted(gpu) for gpu in elsewhere]
    else:
        devices = [_present(device) for device in [*gpus, torch.device("cpu")]]
    wanted = list(dict.fromkeys(elsewhere or map(Architecture.of, gpus)))
    problems = _library_problems()
    for gpu in wanted:
        problems += _gpu_problems(gpu, driver=bool(drivers["nvidia"]))
    if not wanted:
        problems += _unseen_gpu_problems(drivers)
    vllm = _vllm()
    return {
        "sprat": {"version": sprat.__version__, "prefix": sys.prefix},
        "python": platform.python_version(),
        "torch": {
            "version": torch.__version__,
            "cuda": torch.version.cuda,
            "rocm": torch.version.hip,
        },
        "drivers": drivers,
        "backends": [
            _backend(status.name, status.usable, status.detail) for status in sprat.backends()
        ],
        "devices": devices,
        "vllm": vllm,
        "problems": problems + (_vllm_problems(vllm) if vllm else []),
    }


def _vllm() -> Facts | None:
    """From metadata alone, since importing vLLM takes many seconds."""
    if (version := compat.installed_version()) is None:
        return None
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins")
    allowed = os.environ.get("VLLM_PLUGINS", "sprat").split(",")
    return {"version": version, "finds": "sprat" in plugins.names, "allows": "sprat" in allowed}


def _vllm_problems(vllm: Facts) -> list[Facts]:
    problems = [_problem(fault)] if (fault := compat.version_fault()) else []
    if not vllm["finds"]:
        problems.append(_problem("vLLM cannot find sprat: it is on the path, but not installed"))
    if not vllm["allows"]:
        problems.append(_problem("VLLM_PLUGINS leaves sprat out", "unset VLLM_PLUGINS"))
    return problems


def _driver_version(module: str) -> str | None:
    folder = Path("/sys/module", module)
    if (folder / "version").is_file():
        return (folder / "version").read_text().strip()
    return "part of the kernel" if folder.is_dir() else None


def _backend(name: str, usable: bool, detail: str) -> Facts:
    path = None if name == REFERENCE else find_library(name)
    loads = path is not None and not load_backend(name)
    return {
        "name": name,
        "usable": usable,
        "detail": detail,
        "library": path and str(path),
        "architectures": torch.ops.sprat.architectures(name).split() if loads else [],
    }


def _sample_specs() -> dict[str, WeightSpec]:
    return {name: WeightSpec.of(Scheme.of(name), 128, 128) for name in sprat.formats()}


def _present(device: torch.device) -> Facts:
    on_gpu = device.type == "cuda"
    specs = _sample_specs().items()
    return {
        "device": str(device),
        "name": torch.cuda.get_device_name(device) if on_gpu else platform.machine(),
        "architecture": Architecture.of(device).name if on_gpu else None,
        "kernels": {name: best_backend(spec, device, torch.float16) for name, spec in specs},
    }


def _predicted(gpu: Architecture) -> Facts:
    kernels = {
        name: next((row.name for row in NATIVE_BACKENDS.values() if gpu.runs(row, spec)), REFERENCE)
        for name, spec in _sample_specs().items()
    }
    return {"device": None, "name": "on another node", "architecture": gpu.name, "kernels": kernels}


def _problem(text: str, remedy: str | None = None) -> Facts:
    return {"problem": text, "remedy": remedy}


def _torch_serves(amd: bool) -> bool:
    return bool(torch.version.hip if amd else torch.version.cuda)


def _library_problems() -> list[Facts]:
    """Libraries that are there and do not load. `rocm` cannot, under a torch that is not for it."""
    if not (cpu := status_on("cpu", torch.device("cpu"))).usable:
        remedy = install_command("cpu", None, again=find_library("torch") is not None)
        problems = [
            _problem(
                f"the cpu back end cannot run: {cpu.detail}",
                remedy if load_backend("cpu") else None,
            )
        ]
    else:
        problems = []
    for name, row in NATIVE_BACKENDS.items():
        may_load = not row.amd_architectures or _torch_serves(amd=True)
        if name != "cpu" and may_load and find_library(name) and (cause := load_backend(name)):
            problems.append(_problem(cause, install_command(name, None, again=True)))
    return problems


def _gpu_problems(gpu: Architecture, driver: bool) -> list[Facts]:
    amd = gpu.capability is None
    rows = [row for row in NATIVE_BACKENDS.values() if gpu.could_use(row)]
    if not rows:
        return [_problem(f"sprat has no kernels for {gpu.name}, so the slow reference runs there")]
    problems = [] if _torch_serves(amd) else [_torch_problem(amd, f"{gpu.name} GPUs", gpu, driver)]
    for row in reversed(rows):
        if find_library(row.name) is None:
            text = f"{gpu.name} would {'be faster with' if row.family else 'need'} {row.package}"
        elif not load_backend(row.name) and gpu.code_in(row) is None:
            text = f"{find_library(row.name)} holds no code for {gpu.name}"
        else:
            continue
        problems.append(_problem(text, install_command(row.name, gpu, driver=driver)))
    return problems


def _unseen_gpu_problems(drivers: dict[str, str | None]) -> list[Facts]:
    problems = []
    for amd, maker in [(False, "nvidia"), (True, "amdgpu")]:
        if drivers[maker] and _torch_serves(amd):
            problems.append(
                _problem(
                    f"the {maker} driver is loaded, but torch sees no GPU: the driver may be "
                    "too old for it, or this job may have been given none"
                )
            )
        elif drivers[maker]:
            problems.append(
                _torch_problem(amd, f"the GPUs of this node's {maker} driver", None, True)
            )
    return problems


def _torch_problem(amd: bool, what: str, gpu: Architecture | None, driver: bool) -> Facts:
    text = f"this torch has no {'ROCm' if amd else 'CUDA'} support, so it cannot use {what}"
    if amd:
        return _problem(f"{text}; bring one that has, from pip or a site module")
    # Only conda's CUDA variant brings its torch along.
    command = install_command("cuda", gpu, driver=driver)
    return _problem(text, command if "pip" not in command.split() else None)
