"""What a source build makes of its architectures and tools. Nothing here compiles a kernel."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

KERNELS = Path(__file__).parents[2] / "kernels"
KNOWN = "75;80;86;89;90;100;120"

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")


def cmake(*arguments, **environment):
    """Whether it succeeded, and all that it said, on one line."""
    ours = ("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")
    inherited = {name: value for name, value in os.environ.items() if name not in ours}
    command = [shutil.which("cmake"), *map(str, arguments)]
    result = subprocess.run(command, env=inherited | environment, capture_output=True, text=True)
    return result.returncode == 0, " ".join((result.stdout + result.stderr).split())


@pytest.fixture
def call(tmp_path):
    def run(statement, **environment):
        script = tmp_path / "call.cmake"
        includes = "".join(f'include("{path}")\n' for path in (KERNELS / "cmake").iterdir())
        lines = (
            f'cmake_minimum_required(VERSION 3.26)\n{includes}{statement}\nmessage("[${{out}}]")'
        )
        script.write_text(lines)
        return cmake("-P", script, **environment)

    return run


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("text", "result", "words"),
    [
        ("", "75-real;80-real;80-virtual;89-real;90-real;100-real;120-real", "is not set, so"),
        ("5.2;9.0", "90-real", "5.2 is dropped, because the kernels need 7.5"),
        ("8.0 9.0a+PTX", "80-real;90-real;90-virtual", ""),
        (" 10.0a, 7.5 ;sm_80;7.5", "75-real;80-real;100-real", ""),
        ("Hopper", "90-real;90-virtual", ""),
        ("Volta;Ampere+PTX", "80-real;80-virtual", "Volta is dropped"),
        ("75-virtual", "75-virtual", ""),
    ],
)
def test_the_usual_spellings_of_cuda_architectures(call, text, result, words):
    succeeded, said = call(f'sprat_cuda_architectures(out "{text}" "{KNOWN}")')
    assert succeeded and f"[{result}]" in said and words in said


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("8.0 Rubin", "'Rubin' is not a CUDA architecture"),
        ("9", "'9' is not a CUDA architecture"),
        ("gfx942", "'gfx942' is not a CUDA architecture"),
        ("13.7", "this nvcc cannot build for 13.7"),
        ("5.2 7.0", "has no architecture of 7.5 or later"),
        ("native", "'native' needs a GPU"),
    ],
)
def test_bad_cuda_architectures_are_refused_by_name(call, tmp_path, text, words):
    succeeded, said = call(f'sprat_cuda_architectures(out "{text}" "{KNOWN}")', PATH=str(tmp_path))
    assert not succeeded and words in said


def test_native_is_each_gpu_that_is_here(call, tmp_path):
    program(tmp_path / "nvidia-smi", "echo 8.6; echo 9.0; echo 8.6")
    _, said = call(f'sprat_cuda_architectures(out native "{KNOWN}")', PATH=str(tmp_path))
    assert "[86-real;90-real]" in said


@pytest.mark.parametrize(
    ("text", "succeeds", "words"),
    [
        ("", True, "[gfx90a;gfx942;gfx950]"),
        ("gfx942:xnack-;gfx942:xnack+ gfx90a", True, "[gfx942;gfx90a]"),
        ("gfx1100;gfx950", True, "gfx1100 is dropped"),
        ("gfx1100", False, "has none of gfx90a gfx942 gfx950"),
        ("MI300", False, "'MI300' is not an AMD architecture"),
    ],
)
def test_amd_architectures(call, text, succeeds, words):
    succeeded, said = call(f'sprat_rocm_architectures(out "{text}")')
    assert succeeded == succeeds and words in said


def configure(folder, *options, **environment):
    return cmake(
        "-S",
        KERNELS,
        "-B",
        folder / "build",
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
        *options,
        **environment,
    )


@pytest.mark.parametrize(
    ("part", "compiler", "version", "words"),
    [
        (
            "SPRAT_CUDA",
            "CMAKE_CUDA_COMPILER",
            "release 12.4, V12.4.9",
            "CUDA 12.8 or later, and found 12.4",
        ),
        (
            "SPRAT_ROCM",
            "SPRAT_HIP_COMPILER",
            "AMD clang version 18.0.0",
            "clang 20 or later, and found 18.0",
        ),
    ],
)
def test_a_compiler_that_is_too_old_is_named(tmp_path, part, compiler, version, words):
    options = ["-DSPRAT_CUDA=OFF", f"-D{compiler}={program(tmp_path / 'old', f'echo {version}')}"]
    for setting in ("ON", "AUTO"):
        succeeded, said = configure(
            tmp_path,
            *options,
            f"-D{part}={setting}",
            PYTORCH_ROCM_ARCH="gfx942" * (part == "SPRAT_ROCM"),
        )
        assert succeeded == (setting == "AUTO") and words in said


@pytest.fixture
def configure_cuda(tmp_path):
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        pytest.skip("needs nvcc")

    def run(architectures, cutlass):
        (tmp_path / "cutlass").mkdir(exist_ok=True)
        version = "".join(
            map("#define CUTLASS_{} {}\n".format, ("MAJOR", "MINOR", "PATCH"), cutlass)
        )
        (tmp_path / "cutlass" / "version.h").write_text(version)
        options = [f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DSPRAT_CUTLASS_HEADERS={tmp_path}"]
        return configure(
            tmp_path,
            "-DSPRAT_CUDA=ON",
            "-DSPRAT_SM100A=ON",
            *options,
            TORCH_CUDA_ARCH_LIST=architectures,
            CUDAARCHS="52",
        )

    return run


def code_by_library(folder):
    found = {}
    for entry in json.loads((folder / "build" / "compile_commands.json").read_text()):
        library = re.search(r"sprat_(\w+)\.dir", entry["command"])[1]
        code = frozenset(
            re.findall(r"code=\W*(\w+)", entry["command"].replace("generate-code=", ""))
        )
        assert found.setdefault(library, code) == code
    return {library: set(code) for library, code in found.items() if code}


def test_each_library_gets_its_own_architectures_and_no_others(configure_cuda, tmp_path):
    assert configure_cuda("8.0 9.0a 10.0a", (4, 3, 4))[0]
    expected = {"cuda": {"sm_80", "sm_90", "sm_100"}, "sm90a": {"sm_90a"}, "sm100a": {"sm_100f"}}
    assert code_by_library(tmp_path) == expected
    assert configure_cuda("12.1", (4, 3, 4))[0]
    assert code_by_library(tmp_path) == {"cuda": {"sm_121"}, "sm120a": {"sm_120f"}}
    assert configure_cuda("7.5;8.6+PTX", (4, 3, 4))[0]
    assert code_by_library(tmp_path) == {"cuda": {"sm_75", "sm_86", "compute_86"}}
    succeeded, said = configure_cuda("10.0", (4, 3, 3))
    assert not succeeded and "add-on needs CUTLASS 4.3.4 or later, and found 4.3.3" in said


def test_on_arm_pixiw_gives_pixi_a_manifest_for_arm(tmp_path):
    (clone := tmp_path / "a clone").mkdir()
    for name in ("pixiw", "pixi.toml", "README.md"):
        shutil.copy(KERNELS.parent / name, clone)
    program(tmp_path / "uname", "echo aarch64")
    program(tmp_path / "pixi", "test -f README.md && cat pixi.toml")
    path = f"{tmp_path}:{os.environ['PATH']}"
    text = subprocess.check_output([clone / "pixiw", "run"], env={"PATH": path}, text=True)
    ours, theirs = tomllib.loads((clone / "pixi.toml").read_text()), tomllib.loads(text)
    assert theirs["workspace"]["platforms"] == ["linux-aarch64"] and "linux-64" not in text
    assert theirs["tasks"] == ours["tasks"]
    for part in ("environments", "feature"):
        assert theirs[part].keys() == ours[part].keys() - {"aarch64"}


def test_the_recipe_and_the_package_have_one_version():
    package = (KERNELS.parent / "python" / "sprat" / "__init__.py").read_text()
    (version,) = re.findall(r'__version__ = (".*")', package)
    assert f"version: {version}" in (KERNELS.parent / "recipe" / "recipe.yaml").read_text()
