"""What the built libraries export, link and hold. None of this needs a GPU."""

import functools
import re
import shutil
import subprocess

import pytest

import sprat
from sprat.runtime.backends import NATIVE_BACKENDS
from sprat.runtime.libraries import find_library
from support import TESTS


def inspect(name, tool, *options):
    path = find_library(name)
    if path is None or shutil.which(tool) is None:
        pytest.skip(f"needs libsprat_{name}.so and {tool}")
    return subprocess.run([tool, *options, path], capture_output=True, text=True, check=True).stdout


@functools.lru_cache(1)
def machine_code(name, architecture=None):
    only = [f"--gpu-architecture={architecture}"] if architecture else []
    return inspect(name, "cuobjdump", "--dump-sass", *only)


@pytest.mark.parametrize("name", NATIVE_BACKENDS)
def test_a_back_end_exports_one_symbol(name):
    symbols = inspect(name, "nm", "--dynamic", "--defined-only", "--format=just-symbols")
    assert symbols.split() == ["sprat_backend"]


@pytest.mark.parametrize("name", NATIVE_BACKENDS)
def test_a_back_end_links_neither_torch_nor_cuda(name):
    needed = re.findall(r"NEEDED.*\[(.*)\]", inspect(name, "readelf", "--dynamic"))
    assert needed and not [library for library in needed if re.search("torch|c10|cuda", library)]


def test_the_binding_uses_only_torchs_stable_c_functions():
    symbols = inspect("torch", "nm", "--dynamic", "--undefined-only", "--demangle")
    assert "aoti_torch_" in symbols and not re.search(r"\b(at|c10|torch)::|\b_?Py[A-Z_]", symbols)


def test_the_core_holds_its_default_architectures_and_ptx():
    listing = inspect("cuda", "cuobjdump", "--list-elf", "--list-ptx")
    expected = {f"sm_{number}.cubin" for number in (75, 80, 89, 90, 100, 120)}
    assert set(re.findall(r"sm_\w+\.\w+", listing)) == expected | {"sm_80.ptx"}


def test_the_hopper_add_on_holds_wgmma_and_tma_for_sm_90a_alone():
    listing = inspect("sm90a", "cuobjdump", "--list-elf", "--list-ptx")
    assert set(re.findall(r"sm_\w+\.\w+", listing)) == {"sm_90a.cubin"}
    code = machine_code("sm90a", None)
    dense = ["HGMMA.64x256x16", "IGMMA.64x256x32", "QGMMA.64x256x32"]
    sparse = ["HGMMA.SP.64x256x32", "IGMMA.SP.64x256x64", "QGMMA.SP.64x256x64"]
    assert not [name for name in [*dense, *sparse, "UTMALDG", "UBLKCP"] if name not in code]


def test_the_blackwell_add_on_holds_block_scaled_tcgen05_for_sm_100a_alone():
    listing = inspect("sm100a", "cuobjdump", "--list-elf", "--list-ptx")
    assert set(re.findall(r"sm_\w+\.\w+", listing)) == {"sm_100a.cubin"}
    multiplies = re.findall(r"(UTC\w*MMA)(.*)", machine_code("sm100a"))
    assert {name for name, _ in multiplies} == {"UTCQMMA", "UTCOMMA"}  # Of 8 bits, and of 4.
    # Tensor memory holds the sums, and in a block-scaled multiply the scales too.
    assert all(operands.count("tmem[") >= 3 for _, operands in multiplies)


@pytest.mark.parametrize(("name", "architecture"), [("cuda", "sm_100"), ("sm90a", None)])
def test_no_other_library_holds_tcgen05(name, architecture):
    code = machine_code(name, architecture)
    assert "HMMA" in code and not re.search(r"UTC\w*MMA", code)


@pytest.mark.parametrize(
    ("architecture", "instructions"),
    [
        ("sm_80", ["IMMA.16864.S4.S4", "HMMA.SP.16832", "IMMA.SP.16864.S8.S8"]),
        ("sm_89", ["IMMA.16864.S4.S4", "QMMA.16832", "QMMA.SP.16864"]),
    ],
)
def test_the_core_uses_int4_fp8_and_sparse_tensor_cores(architecture, instructions):
    code = machine_code("cuda", architecture)
    assert not [name for name in instructions if name not in code]


@pytest.mark.parametrize("name", ["cuda", "sm90a", "sm100a"])
def test_kernels_keep_their_state_in_registers(name):
    """A few spilled words are harmless; an object on the stack halves the speed."""
    stacks = re.findall(r"STACK:(\d+)", inspect(name, "cuobjdump", "--dump-resource-usage"))
    assert max(map(int, stacks)) <= 32


def test_the_recipe_and_the_package_have_one_version():
    recipe = (TESTS.parent / "recipe" / "recipe.yaml").read_text()
    assert f'version: "{sprat.__version__}"' in recipe
