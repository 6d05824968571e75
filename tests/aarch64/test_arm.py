"""The Arm build, under qemu. run.sh starts these."""

import os

import pytest
import torch

import sprat
from sprat.runtime import backends
from support import integer_input, make_case
from targets import QEMU_CPU

DECODERS = "w4a16 w4a8 w8a8 w4a4 mxfp4a16 nf4 fp8-block w4a16-2:4"
FORMATS = os.environ.get("SPRAT_TEST_ARM_FORMATS", DECODERS)  # A short run builds only these.


def test_the_processor_decides_the_path():
    best = {"max": "neon_bf16", "neoverse-n1": "neon_dot"}[QEMU_CPU]
    assert f"cpu: usable ({os.environ.get('SPRAT_CPU_ISA', best)})" in map(str, sprat.backends())


def test_it_has_checked_itself_before_its_first_use():
    assert sprat.explain(sprat.Linear.from_linear(torch.nn.Linear(8, 8))).backend == "cpu"
    assert backends._verdicts == {("cpu", torch.device("cpu")): ""}


@pytest.mark.dtypes(torch.bfloat16, torch.float32)
@pytest.mark.formats(*FORMATS.split())
def test_every_size_of_tile(target, format):
    case, x = make_case(target, format, 70, 136, exact=True), integer_input(target, 11, 136)
    expected = case.expected(x)
    for m in range(1, 12):
        assert torch.equal(case.layer(x[:m]), expected[:m]), m
