"""A back end that has never run on its hardware is checked before its first use."""

import pytest
import torch

import sprat
from native import compile_cpp
from sprat.runtime.backends import NativeBackend
from sprat.runtime.libraries import find_library
from support import as_fastest


@pytest.fixture
def trial(request, tmp_path, monkeypatch):
    """The name of an unproven back end for the MX formats, with a fault."""
    name = "trial_" + request.param.replace(" ", "_")
    settings = (f'-DFAULT="{request.param}"', f'-DCPU_LIBRARY="{find_library("cpu")}"')
    library = tmp_path / f"libsprat_{name}.so"
    compile_cpp("simulated/faulty.cpp", library, "-shared", "-fPIC", "-ldl", *settings)
    monkeypatch.setenv("SPRAT_BACKEND_PATH", str(tmp_path), prepend=":")
    with as_fastest(NativeBackend(name, "cpu", "the tests", proven=False)):
        yield name


def layer_of(format):
    return sprat.Linear.from_linear(torch.nn.Linear(64, 8).bfloat16(), format)


@pytest.mark.parametrize("trial", ["none"], indirect=True)
def test_a_sound_one_is_used_and_the_check_leaves_no_trace(trial):
    plain, state = torch.nn.Linear(64, 8).bfloat16(), torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        layer = sprat.Linear.from_linear(plain, "mxfp4")
    assert sprat.explain(layer).backend == trial and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("trial", "cause"),
    [
        ("last output", "mxfp8 in bfloat16 gave a wrong answer for 131 tokens"),
        ("nan", "mxfp8 in float16 gave a wrong answer for 3 tokens"),
        ("unpacking", "lost part of the weight"),
        ("error", "no kernel image"),
    ],
    indirect=["trial"],
)
def test_a_faulty_one_is_set_aside_with_one_warning_and_the_core_takes_over(trial, cause):
    assert sprat.explain(layer_of("w4a16")).others[trial] == "it runs MX alone"
    assert sprat.backends()[0].usable  # Nothing has been packed for it yet.
    with pytest.warns(RuntimeWarning, match=f"the {trial} back end is set aside.*{cause}") as seen:
        layers = [layer_of(format) for format in ("mxfp4", "mxfp8")]
    assert len(seen) == 1 and cause in sprat.backends()[0].detail
    x = torch.eye(64, dtype=torch.bfloat16)
    for layer in layers:
        assert sprat.explain(layer).backend == "cpu" and cause in sprat.explain(layer).others[trial]
        assert torch.equal(layer(x), layer.dequantize().T + layer.bias)
    with pytest.raises(RuntimeError, match="set aside"), sprat.use_backend(trial):
        pass
