"""The instruction set is chosen once a process, so each gets the suite in a process of its own."""

import pytest

import sprat
from support import TESTS, run_python

pytestmark = pytest.mark.subprocess

STATUS = "import sprat; print(next(b for b in sprat.backends() if b.name == 'cpu'))"


@pytest.mark.parametrize(
    "isa", ["portable", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"]
)
def test_each_instruction_set_conforms(request, isa):
    if "cpu" not in (request.config.getoption("backend") or ["cpu"]):
        pytest.skip("the cpu back end is not being tested")
    status = run_python("-c", STATUS, SPRAT_CPU_ISA=isa).stdout.strip()
    if "but this processor has" in status:
        pytest.skip(status)
    assert status == f"cpu: usable ({isa})"
    if status in map(str, sprat.backends()):
        return  # This process's own tests run on it.
    # Only the multiply differs, and it takes float16 as it does float32. K is never split.
    files = [TESTS / "conformance" / f"test_{name}.py" for name in ("codes", "numbers", "shapes")]
    chosen = "(bfloat16 or float32) and not (views or random or fp8_sums or depth)"
    if isa != "portable" and not isa.endswith(("bf16", "amx")):  # They widen bfloat16 first.
        chosen += " and not bfloat16"
    if isa.endswith("vnni"):  # Its floats are those of the set without.
        chosen += " and (w4a8 or w4a4 or w8a8 or integer)"
    options = ("--backend=cpu", "-p", "no:cacheprovider", "-m", "not subprocess", "-k", chosen)
    run_python("-m", "pytest", *files, *options, SPRAT_CPU_ISA=isa)


def test_an_unknown_instruction_set_is_named():
    status = run_python("-c", STATUS, SPRAT_CPU_ISA="neon9").stdout
    assert "not usable (SPRAT_CPU_ISA is neon9, but this processor has" in status
