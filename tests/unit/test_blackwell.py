"""What can be known of the Blackwell add-ons without their hardware. Conformance runs the mocks."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sprat
from native import compile_cpp
from sprat.runtime.libraries import find_library


def test_scales_are_tiled_as_cutlass_tiles_them(tmp_path):
    folders = [Path(sys.prefix, part, "include") for part in ("", "targets/x86_64-linux")]
    if not (folders[0] / "cutlass").is_dir() or not folders[1].is_dir():
        pytest.skip("needs the headers of CUTLASS and CUDA in this environment")
    options = [f"-isystem{folder}" for folder in [*folders, folders[1] / "cccl"]]
    program = compile_cpp("compare_scale_tiling.cpp", tmp_path / "compare", *options)
    sizes = list(itertools.product((1, 33, 128, 129, 700), (1, 12, 257), (1, 128, 129, 576, 7392)))
    lines = "\n".join(f"{m} {n} {k}" for m, n, k in sizes)
    results = subprocess.check_output(program, input=lines, text=True).splitlines()
    assert len(results) == 4 * len(sizes)
    for misplaced, our_bytes, their_bytes in map(str.split, results):
        assert misplaced == "0" and our_bytes == their_bytes


@pytest.mark.parametrize("name", ["sm100a", "sm120a"])
def test_the_add_on_loads_without_a_driver(name):
    if not find_library(name):
        pytest.skip(f"needs libsprat-{name}")
    sprat.backends()
    assert torch.ops.sprat.load(name, str(find_library(name))) == ""


@pytest.mark.parametrize(("name", "family"), [("sm100a", 10), ("sm120a", 12)])
def test_hopper_runs_its_own_add_on_when_both_are_installed(gpu, name, family):
    both = find_library("sm90a") and find_library(name)
    if torch.cuda.get_device_capability(gpu) != (9, 0) or not both:
        pytest.skip("needs a Hopper GPU and both add-ons")
    layer = sprat.Linear.from_linear(torch.nn.Linear(64, 8).to(gpu, torch.float16), "mxfp8")
    explanation, cause = sprat.explain(layer), f"it is for compute capability {family}.x, not 9.0"
    assert (explanation.backend, explanation.others[name]) == ("sm90a", cause)
    torch.ops.sprat.load(name, str(find_library(name)))
    assert tuple(torch.ops.sprat.probe(name, gpu.index)) == (False, cause)
