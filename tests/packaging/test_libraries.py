"""What the built libraries export, link and hold. None of this needs a GPU, or torch."""

import ctypes
import itertools
import os
import re
import sys
from pathlib import Path

import pytest

from libraries import (
    NAMED,
    advertised,
    cuda_code,
    give_up,
    missing_instructions,
    output_of,
    path_of,
    table_of,
)

ADD_ONS = {"sm90a": "sm_90a", "sm100a": "sm_100f", "sm120a": "sm_120f"}
CUDA = ["cuda", *ADD_ONS]
each_backend = pytest.mark.parametrize("name", ["cpu", *CUDA, "rocm"])


@each_backend
def test_a_back_end_exports_one_symbol(name):
    symbols = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", path_of(name))
    assert symbols.split() == ["sprat_backend"]


@each_backend
def test_a_back_end_links_neither_torch_nor_a_gpu_runtime(name):
    needed = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "--dynamic", path_of(name)))
    assert needed and not re.search("torch|c10|cuda|hip|hsa", " ".join(needed))


# Those of RHEL 8, the oldest system that torch's wheels run on.
OLD_RUNTIME = {"GLIBCXX": (3, 4, 25), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}


@pytest.mark.parametrize("name", ["torch", "cpu", *CUDA, "rocm"])
def test_a_library_loads_beside_an_old_systems_cxx_runtime(name):
    """A symbol that this finds belongs in kernels/abi/old_runtime.cpp."""
    symbols = output_of("nm", "--dynamic", "--undefined-only", "--demangle", path_of(name))
    needs = re.findall(r"[Uw] (.*)@(GLIBCXX|CXXABI|GCC)_([\d.]+)$", symbols, re.MULTILINE)
    too_new = [
        symbol
        for symbol, library, version in needs
        if tuple(map(int, version.split("."))) > OLD_RUNTIME[library]
    ]
    assert needs and not too_new


def test_the_binding_uses_only_torchs_stable_c_functions():
    symbols = output_of("nm", "--dynamic", "--undefined-only", "--demangle", path_of("torch"))
    assert "aoti_torch_" in symbols and not re.search(r"\b(at|c10|torch)::|\b_?Py[A-Z_]", symbols)


@pytest.mark.parametrize("name", CUDA)
def test_a_cuda_library_loads_without_a_driver_and_holds_what_it_advertises(name):
    # The listing names code for a family as if it were plain.
    assert cuda_code(name) == {code.removesuffix("f") for code in advertised(name)}
    if name != "cuda":
        assert advertised(name) == {ADD_ONS[name]}
    elif NAMED:  # A package has the defaults.
        machine_code = {f"sm_{number}" for number in (75, 80, 89, 90, 100, 120)}
        assert advertised(name) == machine_code | {"compute_80"}


@pytest.mark.parametrize("name", CUDA)
def test_cuda_kernels_keep_their_state_in_registers(name):
    """A few spilled words are harmless; an object on the stack halves the speed."""
    usage = output_of("cuobjdump", "--dump-resource-usage", path_of(name))
    assert max(map(int, re.findall(r"STACK:(\d+)", usage))) <= 32


@pytest.mark.parametrize(
    ("architecture", "instructions"),
    [
        ("sm_80", ["IMMA.16864.S4.S4", "HMMA.SP.16832", "IMMA.SP.16864.S8.S8"]),
        ("sm_89", ["IMMA.16864.S4.S4", "QMMA.16832", "QMMA.SP.16864"]),
    ],
)
def test_the_core_uses_int4_fp8_and_sparse_tensor_cores(architecture, instructions):
    if architecture not in advertised("cuda"):
        give_up(f"it was not built for {architecture}")
    assert not missing_instructions("cuda", instructions, f"--gpu-architecture={architecture}")


def test_the_hopper_add_on_holds_wgmma_and_tma():
    dense = ["HGMMA.64x256x16", "IGMMA.64x256x32", "QGMMA.64x128x32"]
    sparse = ["HGMMA.SP.64x256x32", "IGMMA.SP.64x256x64", "QGMMA.SP.64x128x64"]
    assert not missing_instructions("sm90a", [*dense, *sparse, "UTMALDG", "UBLKCP"])


def test_hopper_stays_convergent_and_fences_its_loads_before_it_releases_a_stage():
    """Only a release arrives with no count of bytes, on a barrier of the CTA's own."""
    code = output_of("cuobjdump", "--dump-sass", path_of("sm90a"))
    kernels = [text for text in code.split("Function : ") if "gemm_kernel" in text[:200]]
    events = r"\b(LDSM?|FENCE\.VIEW\.ASYNC|SYNCS\.ARRIVE\.TRANS64\.A1T0)\b"
    for kernel in kernels:
        found = re.findall(events, kernel.replace("@!PT LDS", ""))
        seen = [event for event, _ in itertools.groupby(found)]  # One fence may serve two releases.
        before = [last for last, event in itertools.pairwise(seen) if event.startswith("SYNCS")]
        assert set(before) == {"FENCE.VIEW.ASYNC"}, kernel[:200]
        assert "BRA.DIV" not in kernel, kernel[:200]
    assert len(kernels) > 500


def test_sm100a_holds_block_scaled_tcgen05():
    code = output_of("cuobjdump", "--dump-sass", path_of("sm100a"))
    multiplies = re.findall(r"(UTC\w*MMA)(.*)", code)
    assert {name for name, _ in multiplies} == {"UTCQMMA", "UTCOMMA"}  # Of 8 bits, and of 4.
    # Tensor memory holds the sums, and in a block-scaled multiply the scales too.
    assert all(operands.count("tmem[") >= 3 for _, operands in multiplies)


def test_sm120a_holds_block_scaled_mma_and_no_other():
    code = output_of("cuobjdump", "--dump-sass", path_of("sm120a"))
    assert set(re.findall(r"\b[A-Z]MMA\S*", code)) == {
        "QMMA.SF.16832.F32.E4M3.E4M3.E8",
        "OMMA.SF.16864.F32.E2M1.E2M1.E8",
        "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X",
    }


def test_the_core_holds_no_tcgen05():
    """No other library has code for an architecture that could."""
    if "sm_100" not in advertised("cuda"):
        give_up("it was not built for sm_100")
    wanted = ["HMMA", "UTCHMMA", "UTCQMMA", "UTCOMMA"]
    assert missing_instructions("cuda", wanted, "--gpu-architecture=sm_100") == set(wanted[1:])


def amd_code(architecture, folder):
    bundle, code = folder / "bundle", folder / architecture
    output_of("llvm-objcopy", f"--dump-section=.hip_fatbin={bundle}", path_of("rocm"), os.devnull)
    target = f"hipv4-amdgcn-amd-amdhsa--{architecture}"
    if target not in output_of("clang-offload-bundler", "--list", "--type=o", f"--input={bundle}"):
        give_up(f"it was not built for {architecture}")
    files = (f"--input={bundle}", f"--output={code}")
    output_of("clang-offload-bundler", "--unbundle", "--type=o", f"--targets={target}", *files)
    return code


FP8_PAIRS = ["fp8_fp8", "fp8_bf8", "bf8_fp8", "bf8_bf8"]
CDNA2 = {"mfma_f32_16x16x16f16", "mfma_f32_16x16x16bf16_1k", "mfma_i32_16x16x16i8"}
CDNA3 = {
    *(
        f"{kind}_{half}"
        for kind in ("mfma_f32_16x16x16", "smfmac_f32_16x16x32")
        for half in ("f16", "bf16")
    ),
    *(
        f"{kind}_{pair}"
        for kind in ("mfma_f32_16x16x32", "smfmac_f32_16x16x64")
        for pair in FP8_PAIRS
    ),
    *("mfma_i32_16x16x32_i8", "smfmac_i32_16x16x64_i8"),
}


@pytest.mark.parametrize(
    ("architecture", "expected"), [("gfx90a", CDNA2), ("gfx942", CDNA3), ("gfx950", CDNA3)]
)
def test_amd_code_has_its_matrix_instructions_and_no_spills(architecture, expected, tmp_path):
    code = amd_code(architecture, tmp_path)
    listing = output_of("llvm-objdump", "--disassemble", code)
    assert set(re.findall(r"v_(s?mfma\w+)", listing)) == expected
    notes = output_of("llvm-readelf", "--notes", code)
    for field in ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"):
        assert set(re.findall(rf"\.{field}: +(\d+)", notes)) == {"0"}, field
    assert max(map(int, re.findall(r"group_segment_fixed_size: +(\d+)", notes))) <= 64 << 10


def test_the_rocm_library_binds_to_a_hip_runtime_that_is_loaded_already():
    path_of("rocm")
    runtime = next(Path(sys.prefix, "lib").glob("libamdhip64.so*"), None)
    if runtime is None:
        give_up("needs hip-runtime-amd")
    ctypes.CDLL(runtime, os.RTLD_GLOBAL)
    assert advertised("rocm") <= {"gfx90a", "gfx942", "gfx950"}
    assert re.search(b"device", table_of("rocm").probe(99, None))  # HIP's own complaint.
