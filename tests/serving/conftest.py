"""A real vLLM, on the GPU if there is one. It finds sprat by the entry point in pyproject.toml."""

import atexit
import gc
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def install_entry_points():
    groups = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"][
        "entry-points"
    ]
    if not torch.cuda.is_available():
        groups["vllm.platform_plugins"] = {"cpu_platform": "cpu_platform:class_name"}
    site = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, site)
    (record := site / "sprat_tests-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: sprat-tests\nVersion: 0\n")
    lines = [
        f"[{group}]\n{name} = {to}\n" for group in groups for name, to in groups[group].items()
    ]
    (record / "entry_points.txt").write_text("".join(lines))
    sys.path += [str(site), str(HERE.parent / "models")]
    paths = [os.environ.get("PYTHONPATH", ""), site, HERE, HERE.parent]
    os.environ |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CACHE_ROOT": str(site)}


install_entry_points()
os.environ |= {
    # Nothing leaves the loopback interface.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    # Engines start in this process, in a second rather than twenty.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "SPRAT_STRICT": "1",
}


@pytest.fixture(autouse=True)
def no_full_collections(monkeypatch):
    """vLLM asks for eight as an engine starts and stops, which is most of a test's time."""
    monkeypatch.setattr(gc, "collect", lambda generation=2: 0)
