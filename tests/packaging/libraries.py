"""Finds built libraries and runs tools on them, without torch, which a package's test may lack."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# If this is set, only these are tested, and whatever would make their tests skip fails them.
NAMED = os.environ.get("SPRAT_TEST_LIBRARIES", "").split()


def give_up(cause):
    (pytest.fail if NAMED else pytest.skip)(cause)


def path_of(name):
    if NAMED and name not in NAMED:
        pytest.skip("it is not among SPRAT_TEST_LIBRARIES")
    folders = filter(None, os.environ.get("SPRAT_BACKEND_PATH", "").split(":"))
    checkout = Path(__file__).parents[2] / "python" / "sprat" / "lib"
    for folder in [*folders, checkout, Path(sys.prefix, "lib", "sprat")]:
        if (path := Path(folder, f"libsprat_{name}.so")).is_file():
            return path
    give_up(f"needs libsprat_{name}.so")


def command(tool, *arguments):
    if not shutil.which(tool):
        give_up(f"needs {tool}")
    return [tool, *map(str, arguments)]


def output_of(tool, *arguments):
    return subprocess.check_output(command(tool, *arguments), text=True)


def missing_instructions(name, instructions, *options):
    """Stops as soon as all have been seen: a whole listing takes minutes."""
    missing = set(instructions)
    path = path_of(name)
    listing = command("cuobjdump", "--dump-sass", *options, path)
    with subprocess.Popen(listing, stdout=subprocess.PIPE, text=True) as process:
        while missing and (lines := "".join(process.stdout.readlines(1 << 20))):
            missing = {instruction for instruction in missing if instruction not in lines}
        process.kill()
    return missing


def cuda_code(name):
    """As the table of a back end names it."""
    listing = output_of("cuobjdump", "--list-elf", "--list-ptx", path_of(name))
    found = re.findall(r"sm_(\w+)\.(cubin|ptx)", listing)
    return {f"{'sm' if kind == 'cubin' else 'compute'}_{number}" for number, kind in found}


class Table(ctypes.Structure):
    """The start of SpratBackend."""

    _fields_ = (
        ("abi_version", ctypes.c_uint32),
        ("device_type", ctypes.c_int32),
        ("architectures", ctypes.c_char_p),
        ("layout", ctypes.c_char_p),
        ("probe", ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int32, ctypes.c_void_p)),
    )


def table_of(name):
    entry = ctypes.CDLL(path_of(name)).sprat_backend
    entry.restype = ctypes.POINTER(Table)
    return entry().contents


def advertised(name):
    return set(table_of(name).architectures.decode().split())
