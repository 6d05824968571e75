"""A test that takes `target`, `backend` or `gpu_backend` runs on each back end that declares its
formats: `format` or `scheme` if it takes one, or else all that its `formats` marker names.

By default, the CPU and the emulators take each format of a test in one of their input types, in
rotation, and the emulators share the formats out too. `--backend` gives one every combination.
"""

import os
from pathlib import Path

import pytest
import torch

import sprat
from sprat.checkpoints.folders import hub_answers
from sprat.cli.demo import DEFAULT_MODEL
from sprat.formats.elements import FLOAT_ELEMENTS, dtype_name
from sprat.formats.scheme import Scheme
from support import scheme_id, schemes_of
from targets import EMULATED, TESTED, Target, known, status_of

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
        help="test this back end alone and in full, and fail rather than skip if it is not usable",
    )
    parser.addoption(
        "--require-emulators", action="store_true", help="fail if they have not been built"
    )


def marked(metafunc, name, default):
    marker = metafunc.definition.get_closest_marker(name)
    return marker.args if marker else default


def backends_for(metafunc, fixture):
    names = metafunc.config.getoption("backend") or TESTED
    names = [name for name in names if name in marked(metafunc, "backends", TESTED)]
    if metafunc.definition.get_closest_marker("native"):
        names = [name for name in names if name not in EMULATED]
    return [n for n in names if fixture != "gpu_backend" or TESTED[n].device_type != "cpu"]


def formats_for(metafunc):
    """The name of the test's argument, if it has one, and each value with the schemes it needs."""
    names = marked(metafunc, "formats", sprat.formats())
    if "format" in metafunc.fixturenames:
        return ["format"], [([name], name, [Scheme.of(name)]) for name in names]
    if "scheme" in metafunc.fixturenames:
        # Enough to reach every kernel: groups within a K tile, as long as one, and none.
        schemes = [s for name in names for s in schemes_of(name, (32, 128, None))]
        return ["scheme"], [([scheme], scheme_id(scheme), [scheme]) for scheme in schemes]
    return [], [([], "", [*map(Scheme.of, marked(metafunc, "formats", ["w4a16"]))])]


def in_rotation(targets, turn):
    """One of the CPU's, one of the emulators', and all of each GPU's."""
    cpu, emulated = ([t for t in targets if t.backend in names] for names in (["cpu"], EMULATED))
    chosen = [group[turn % len(group)] for group in (cpu, emulated) if group]
    return [target for target in targets if target in chosen or target not in cpu + emulated]


def pytest_generate_tests(metafunc):
    arguments, choices = formats_for(metafunc)
    fixtures = sorted({"target", "backend", "gpu_backend"} & {*metafunc.fixturenames})
    if not fixtures:
        if arguments:
            metafunc.parametrize(arguments, [pytest.param(*v, id=label) for v, label, _ in choices])
        return
    names, cases = backends_for(metafunc, fixtures[0]), []
    # float16 is the type that every back end takes.
    dtypes = marked(metafunc, "dtypes", FLOAT_ELEMENTS if "target" in fixtures else [torch.float16])
    absent = [name for name in names if not status_of(name).usable]
    for name in absent:
        is_required = name in EMULATED and metafunc.config.getoption("require_emulators")
        if name == "cpu" or is_required or metafunc.config.getoption("backend"):
            pytest.fail(str(status_of(name)))
    targets = [Target(name, dtype) for name in names if name not in absent for dtype in dtypes]
    for number, (values, label, schemes) in enumerate(choices):
        able = [target for target in targets if all(map(target.is_tested_on, schemes))]
        if arguments and not metafunc.config.getoption("backend"):
            able = in_rotation(able, number + len(metafunc.function.__name__))
        for target in able:
            words = [target.backend, *[dtype_name(target.dtype)] * ("target" in fixtures)]
            case_id = "-".join(filter(None, [*words, label]))
            cases.append(pytest.param(target.suited_to(schemes), *values, id=case_id))
    if absent:
        skip = pytest.mark.skip(reason=f"not usable here: {', '.join(absent)}")
        cases.append(pytest.param(None, *[None] * len(arguments), id="absent", marks=skip))
    metafunc.parametrize([*fixtures, *arguments], cases, indirect=fixtures)


def pytest_report_header():
    rotation = "without --backend, the CPU and the emulators take input types in rotation"
    return [*(str(status_of(name)) for name in TESTED), rotation]


def forced_target(request):
    with known(request.param.backend), sprat.use_backend(request.param.backend):
        yield request.param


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
