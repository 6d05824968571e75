"""`sprat doctor`, `selftest` and `modulefile`. tests/channel has them in an installed prefix."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

import sprat
from native import compile_cpp
from sprat.cli import diagnosis, installation
from sprat.cli.main import main
from sprat.formats.scheme import Scheme
from sprat.formats.spec import WeightSpec
from sprat.runtime import architectures, backends
from sprat.runtime.architectures import Architecture
from sprat.runtime.libraries import find_library
from sprat.runtime.operators import backend_for
from support import run_python

DEFAULT_CODE = "sm_75 sm_80 compute_80 sm_89 sm_90 sm_100 sm_120"


def doctor(capsys, *arguments):
    assert main(["doctor", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_doctor_describes_this_node(capsys):
    facts = doctor(capsys)
    assert facts["torch"]["version"] == torch.__version__
    assert [row["name"] for row in facts["backends"]] == [row.name for row in sprat.backends()]
    assert facts["devices"][-1]["kernels"] == dict.fromkeys(sprat.formats(), "cpu")
    assert main(["doctor"]) == 0 and str(find_library("cpu")) in capsys.readouterr().out


def test_doctor_predicts_what_this_gpu_runs(capsys, gpu):
    here = doctor(capsys)["devices"][gpu.index]
    assert (
        doctor(capsys, "--arch", here["architecture"])["devices"][0]["kernels"] == here["kernels"]
    )


@pytest.mark.parametrize(
    ("held", "name", "code"),
    [
        (DEFAULT_CODE, "8.6", "sm_80"),
        (DEFAULT_CODE, "sm_90a", "sm_90"),
        (DEFAULT_CODE, "10.3", "sm_100"),
        (DEFAULT_CODE, "SM110", "compute_80"),
        (DEFAULT_CODE, "sm_70", None),
        (DEFAULT_CODE, "gfx942", None),
        ("sm_89 sm_90 compute_90", "sm_86", None),
        ("sm_80", "sm_90", None),
    ],
)
def test_which_code_of_the_core_a_gpu_would_run(monkeypatch, held, name, code):
    monkeypatch.setattr(architectures, "load_backend", lambda name: None)
    monkeypatch.setattr(torch.ops.sprat, "architectures", lambda name: held, raising=False)
    assert Architecture.named(name).code_in(backends.NATIVE_BACKENDS["cuda"]) == code


@pytest.mark.parametrize(
    ("blackwell", "name", "expected"),
    [
        ("sm_100f", "10.0", "sm100a"),
        ("sm_100f", "10.3", "sm100a"),
        ("sm_100a", "10.3", "cuda"),
        ("sm_100f", "11.0", "cuda"),
        ("sm_100f", "12.0", "sm120a"),
        ("sm_100f", "12.1", "sm120a"),
        ("sm_100a", "12.0", "sm120a"),
        ("sm_100a", "12.1", "cuda"),
        ("sm_100f", "9.0", "sm90a"),
    ],
)
def test_doctor_predicts_each_format_by_what_is_held(monkeypatch, blackwell, name, expected):
    held = {"cuda": DEFAULT_CODE, "sm90a": "sm_90a", "sm100a": blackwell}
    held["sm120a"] = blackwell.replace("100", "120")
    monkeypatch.setattr(architectures, "load_backend", lambda name: None)
    monkeypatch.setattr(torch.ops.sprat, "architectures", held.get, raising=False)
    kernels = diagnosis._predicted(Architecture.named(name))["kernels"]
    assert {kernels[format] for format in ("mxfp8", "mxfp4", "nvfp4")} == {expected}
    assert kernels["w4a16"] == ("sm90a" if expected == "sm90a" else "cuda")
    unlisted = {f for f in sprat.formats() if "cuda" not in Scheme.of(f).variants[0].backends}
    assert {format for format in kernels if kernels[format] == "reference"} == unlisted


def test_doctor_answers_for_other_nodes(capsys):
    facts = doctor(capsys, "--arch", "sm_90", "gfx1100", "sm_61")
    assert [device["architecture"] for device in facts["devices"]] == ["sm_90", "gfx1100", "sm_61"]
    assert set(facts["devices"][1]["kernels"].values()) == {"reference"}
    problems = "\n".join(problem["problem"] for problem in facts["problems"])
    assert "no kernels for gfx1100" in problems and "no kernels for sm_61" in problems
    assert ("sm_90 would be faster with libsprat-sm90a" in problems) == (not find_library("sm90a"))
    assert main(["doctor", "--arch", "h100"]) == 1
    assert "'h100' is not a GPU architecture" in capsys.readouterr().err


def test_the_install_command_suits_the_installer(monkeypatch, tmp_path):
    prefix, hopper = tmp_path / "my env", Architecture.named("sm_90")
    (prefix / "conda-meta").mkdir(parents=True)
    monkeypatch.setattr(sys, "prefix", str(prefix))
    monkeypatch.setattr(
        sprat, "__file__", str(prefix / "lib/python/site-packages/sprat/__init__.py")
    )
    command = installation.install_command("sm90a", hopper)
    assert command.startswith("SPRAT_CUDA=ON TORCH_CUDA_ARCH_LIST='all 9.0'") and "pip" in command
    record = {"build": "cuda129_pyh1_0", "url": "file:///a%20channel/noarch/sprat-1-0.conda"}
    (prefix / "conda-meta" / "sprat-1-0.json").write_text(json.dumps(record))
    assert installation.install_command("sm90a", hopper, driver=False) == (
        f"CONDA_OVERRIDE_CUDA=12.9 conda install -p '{prefix}' -c '/a channel' -c conda-forge "
        "libsprat-sm90a"
    )
    (prefix / "conda-meta" / "pixi").touch()
    assert installation.install_command("rocm", None) == "pixi add 'sprat=*=rocm*'"


@pytest.mark.subprocess
def test_a_broken_library_gets_its_file_error_and_remedy_and_fails_the_selftest(tmp_path):
    path = tmp_path / "libsprat_cpu.so"
    path.write_bytes(find_library("cpu").read_bytes()[:20000])
    folders = {"SPRAT_BACKEND_PATH": f"{tmp_path}:{find_library('torch').parent}"}
    facts = json.loads(run_python("-m", "sprat", "doctor", "--json", **folders).stdout)
    problem = facts["problems"][0]
    assert f"{path}: the file is truncated" in problem["problem"] and problem["remedy"]
    result = run_python("-m", "sprat", "selftest", "--device", "cpu", check=False, **folders)
    assert result.returncode == 1 and "FAILED for cpu" in result.stderr


def test_selftest_passes_every_format(capsys):
    assert main(["selftest"]) == 0
    output = capsys.readouterr().out
    assert all(f"  {name:11} passed" in output for name in sprat.formats())


@pytest.mark.subprocess
def test_selftest_fails_on_one_wrong_output(tmp_path):
    settings = ('-DFAULT="last output"', f'-DCPU_LIBRARY="{find_library("cpu")}"')
    compile_cpp("simulated/faulty.cpp", tmp_path / "libsprat_cpu.so", "-shared", "-fPIC", *settings)
    folders = f"{tmp_path}:{find_library('torch').parent}"
    result = run_python(
        "-m", "sprat", "selftest", "--device", "cpu", check=False, SPRAT_BACKEND_PATH=folders
    )
    assert result.returncode == 1 and "in bfloat16 gave a wrong answer for 131" in result.stdout


@pytest.mark.subprocess
def test_every_kernel_runs_from_machine_code(gpu):
    code = Architecture.of(gpu).code_in(backends.NATIVE_BACKENDS["cuda"])
    if not code or not code.startswith("sm_"):
        pytest.skip("the core has no machine code for this GPU")
    assert "Passed" in run_python("-m", "sprat", "selftest", CUDA_DISABLE_PTX_JIT="1").stdout


@pytest.fixture
def amd_gpu(monkeypatch):
    """A ROCm build of torch, with the default library and a GPU of the name that is set."""
    properties = SimpleNamespace(gcnArchName="")
    monkeypatch.setattr(torch.version, "hip", "6.3")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(backends, "_probe", backends._probe.__wrapped__)
    monkeypatch.setattr(backends, "load_backend", lambda name: None)
    monkeypatch.setattr(
        torch.ops.sprat, "architectures", lambda name: "gfx90a gfx942", raising=False
    )
    return properties


def test_another_amd_gpu_gets_the_reference_with_a_warning_that_names_it(amd_gpu):
    amd_gpu.gcnArchName = "gfx1100:xnack-"
    spec = WeightSpec.of(Scheme.of("w4a16"), 3, 8)
    with pytest.warns(RuntimeWarning, match=r"\(rocm: it is for gfx90a, gfx942, not gfx1100\)"):
        assert backend_for(spec, torch.device("cuda", 63), torch.float16, "") == "reference"


def test_no_amd_gpu_is_said_plainly():
    if torch.version.hip and torch.cuda.is_available():
        pytest.skip("there is one")
    assert "rocm: not usable (no AMD GPU" in "".join(map(str, sprat.backends()))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent", "has no bin/sprat"),
        ("a:b", "has a colon"),
        ("a\nb", "cannot hold"),
        ('a"b', "misread"),
    ],
)
def test_modulefile_refuses_what_would_not_work(capsys, tmp_path, name, words):
    if name != "absent":
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / "bin" / "sprat").touch()
    assert main(["modulefile", "--language=tcl", "--prefix", str(tmp_path / name)]) == 1
    output = capsys.readouterr()
    assert words in output.err and not output.out
