"""How this sprat was installed, and so the command that adds to it."""

import json
import shlex
import sys
from pathlib import Path
from urllib.parse import unquote

import sprat
from sprat.runtime.architectures import Architecture
from sprat.runtime.backends import NATIVE_BACKENDS

_SPECS = {
    "cpu": ["libsprat"],
    "cuda": ["sprat=*=cuda*"],
    "rocm": ["sprat=*=rocm*"],
    **{name: [row.package] for name, row in NATIVE_BACKENDS.items() if row.family},
}


def install_command(
    backend: str, gpu: Architecture | None, *, driver: bool = True, again: bool = False
) -> str:
    """`again` is for a library that is there, but broken."""
    records = sorted(Path(sys.prefix, "conda-meta").glob("sprat-[0-9]*.json"))
    if not records or not Path(sprat.__file__).is_relative_to(sys.prefix):
        return _source_command(backend, gpu)
    record = json.loads(records[0].read_bytes())
    specs = _SPECS[backend]
    if again:
        specs = specs if NATIVE_BACKENDS[backend].family else ["libsprat"]
    if Path(sys.prefix, "conda-meta", "pixi").exists():
        return shlex.join(["pixi", "reinstall" if again else "add", *specs])
    # The installer must be told of a driver that only the other nodes have.
    version = "12.9" if record["build"].startswith("cuda12") else "13.0"
    override = f"CONDA_OVERRIDE_CUDA={version} " if gpu and gpu.capability and not driver else ""
    url = record.get("url", "")
    local = ["-c", unquote(url.removeprefix("file://")).rsplit("/", 2)[0]] * url.startswith("file:")
    options = ["-p", sys.prefix, *local, "-c", "conda-forge", *["--force-reinstall"] * again]
    return override + shlex.join(["conda", "install", *options, *specs])


def _source_command(backend: str, gpu: Architecture | None) -> str:
    clone = Path(sprat.__file__).parents[2]
    if (clone / "pixiw").is_file() and backend != "rocm":
        environment = [] if backend == "cpu" else ["-e", "cuda"]
        return shlex.join([str(clone / "pixiw"), "run", *environment, "build"])
    settings = []
    if backend == "rocm":
        settings = ["SPRAT_ROCM=ON"]
    elif backend != "cpu":
        settings = ["SPRAT_CUDA=ON"]
        if gpu and gpu.capability:
            settings.append("TORCH_CUDA_ARCH_LIST='all {}.{}'".format(*gpu.capability))
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps", "."]
    cutlass = ", with CUTLASS 4.3.4 installed" if backend == "sm100a" else ""
    return f"{' '.join([*settings, shlex.join(pip)])}  # in a clone of sprat{cutlass}"
