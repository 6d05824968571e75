import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import sprat
from sprat.checkpoints.folders import hub_answers
from sprat.cli.demo import DEFAULT_MODEL
from sprat.formats.elements import dtype_name
from sprat.runtime.backends import NATIVE_BACKENDS, NativeBackend
from support import as_fastest, scheme_id, schemes_of

# These run the code of a back end whose hardware is missing. See tests/stand_ins.
EMULATED = [f"rocm_{name}_emulated" for name in ("gfx90a", "gfx942", "gfx950")]
STAND_INS = {
    name: NativeBackend(name, device_type, "the SPRAT_STAND_INS option", proven=False)
    for name, device_type in {"sm100a_stand_in": "cuda", **dict.fromkeys(EMULATED, "cpu")}.items()
}
TESTED = NATIVE_BACKENDS | STAND_INS
LEFT_TO_THE_CORE = "sm100a leaves other formats to the core"
# By name, since a mirror of the Hub may serve files that it cannot list.
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=list(TESTED),
        help="test this back end alone, and fail rather than skip if it is not usable",
    )


@dataclass(frozen=True)
class Target:
    """A back end, forced, and an input type."""

    backend: str
    device: torch.device
    dtype: torch.dtype

    @property
    def is_emulated(self):
        return self.backend in EMULATED

    @property
    def flushes_subnormals(self):
        """gfx90a's multipliers take them as zero."""
        if self.backend == "rocm":
            return "gfx90a" in torch.cuda.get_device_properties(self.device).gcnArchName
        return "gfx90a" in self.backend

    def size(self, usual, emulated):
        return emulated if self.is_emulated else usual


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("backend") or list(TESTED)
    if "target" in metafunc.fixturenames:
        cases = [
            pytest.param((name, dtype), id=f"{name}-{dtype_name(dtype)}")
            for name in names
            for dtype in (torch.float16, torch.bfloat16, torch.float32)
            if dtype != torch.float32 or name == "cpu"
        ]
        metafunc.parametrize("target", cases, indirect=True)
    for fixture in {"backend", "gpu_backend"} & set(metafunc.fixturenames):
        # float16 is the type that every back end takes.
        chosen = [
            name for name in names if fixture == "backend" or TESTED[name].device_type != "cpu"
        ]
        cases = [pytest.param((name, torch.float16), id=name) for name in chosen]
        metafunc.parametrize(fixture, cases, indirect=True)
    if "format" in metafunc.fixturenames:
        metafunc.parametrize("format", sprat.formats())
    if "scheme" in metafunc.fixturenames:
        # Enough to reach every kernel: groups within a block of K, as long as one, and none.
        schemes = [s for name in sprat.formats() for s in schemes_of(name, (32, 128, None))]
        metafunc.parametrize("scheme", schemes, ids=scheme_id)


def format_of(item):
    parameters = item.callspec.params
    return parameters["scheme"].format if "scheme" in parameters else parameters.get("format")


def pytest_collection_modifyitems(items):
    """gfx950 runs the code of gfx942, but for FP8."""

    def repeats_gfx942(item):
        return "[rocm_gfx950" in item.name and not re.search("[-_]fp8|e4m3|e5m2", item.name)

    items[:] = [item for item in items if not repeats_gfx942(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except RuntimeError as error:
        if "2:4 sparsity needs compute capability 8.0" in str(error) and "7.5" in str(
            sprat.backends()
        ):
            pytest.skip("7.5 has no sparse tensor cores")
        if "it runs mxfp8 and mxfp4 alone" in str(error):
            pytest.skip(LEFT_TO_THE_CORE)
        raise


def forced_target(request):
    name, dtype = request.param
    if name.startswith("sm100a") and format_of(request.node) not in (None, "mxfp8", "mxfp4"):
        pytest.skip(LEFT_TO_THE_CORE)
    if name in EMULATED and request.node.get_closest_marker("native"):
        pytest.skip("too slow, or of no meaning, on an emulator")
    with as_fastest(STAND_INS[name]) if name in STAND_INS else contextlib.nullcontext():
        target = usable_target(name, dtype, named=bool(request.config.getoption("backend")))
        with sprat.use_backend(name):
            yield target


def usable_target(name, dtype, named):
    status = next(status for status in sprat.backends() if status.name == name)
    if not status.usable:
        (pytest.fail if named or name == "cpu" else pytest.skip)(str(status))
    if dtype == torch.bfloat16 and status.detail.endswith("code for 7.5"):
        pytest.skip("7.5 has no bfloat16")
    device = torch.empty(0, device=NATIVE_BACKENDS[name].device_type).device
    return Target(name, device, dtype)


target = pytest.fixture(forced_target, name="target")
backend = pytest.fixture(forced_target, name="backend")
gpu_backend = pytest.fixture(forced_target, name="gpu_backend")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(scope="session")
def real_model_folder():
    """SPRAT_TEST_MODEL names a local copy, for machines with no network."""
    import huggingface_hub

    if folder := os.environ.get("SPRAT_TEST_MODEL"):
        return Path(folder)
    try:
        offline = not hub_answers(DEFAULT_MODEL)
        paths = [
            huggingface_hub.hf_hub_download(DEFAULT_MODEL, name, local_files_only=offline)
            for name in MODEL_FILES
        ]
    except OSError as error:
        pytest.skip(f"cannot fetch {DEFAULT_MODEL}: {error}")
    return Path(paths[0]).parent
