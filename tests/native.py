"""Small programs and libraries that tests build from the kernels' headers."""

import shutil
import subprocess

import pytest

from support import TESTS


def compile_cpp(source, output, *options):
    kernels = TESTS.parent / "kernels"
    if not shutil.which("c++") or not kernels.is_dir():
        pytest.skip("needs a C++ compiler and the kernels' source")
    command = ["c++", TESTS / source, "-std=c++20", "-O1", f"-I{kernels}", "-o", output, *options]
    subprocess.run(command, check=True)
    return output
