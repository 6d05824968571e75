import itertools
import shutil
import struct
import subprocess
import threading
from pathlib import Path

import pytest
import torch

import sprat
from sprat.formats.elements import SCALE_DTYPES, Element
from sprat.formats.scheme import Scheme
from sprat.formats.spec import WeightSpec
from sprat.runtime import backends
from sprat.runtime.libraries import file_fault, find_library
from support import run_python


def layer_of():
    return sprat.Linear.from_linear(torch.nn.Linear(64, 8))


def test_the_public_api_is_this_and_no_more():
    names = """Embedding Experts Linear QuantizedWeight SpratConfig backends batch_invariant explain
        export formats load ops optimize quantize save shard use_backend"""
    assert sprat.__all__ == names.split()
    names = """QuantizedActivations SparseActivations compress_2_4 decompress_2_4
        dequantize_tinygemm linear quantize_activations sparse_linear sparsify_activations
        unpack_tinygemm"""
    assert sprat.ops.__all__ == names.split()


def test_explain_accounts_for_every_back_end():
    explanation = sprat.explain(layer_of())
    assert explanation.backend == "cpu"
    assert {"cpu", *explanation.others} == {status.name for status in sprat.backends()}
    assert "not cuda: it runs on cuda devices, not cpu" in str(explanation)


def test_use_backend_nests_and_stays_on_its_thread():
    layer, seen = layer_of(), []
    with sprat.use_backend("reference"):
        with sprat.use_backend("cpu"):
            seen.append(sprat.explain(layer).backend)
        thread = threading.Thread(target=lambda: seen.append(sprat.explain(layer).backend))
        thread.start()
        thread.join()
        seen.append(sprat.explain(layer).backend)
    assert [*seen, sprat.explain(layer).backend] == ["cpu", "cpu", "reference", "cpu"]


def test_a_back_end_that_cannot_run_raises_when_forced():
    with pytest.raises(ValueError, match="unknown back end 'gpu'"), sprat.use_backend("gpu"):
        pass
    with pytest.raises(RuntimeError, match="the cuda back end"), sprat.use_backend("cuda"):
        layer_of()(torch.ones(64))


@pytest.mark.formats("mxfp8")
def test_a_back_end_takes_the_formats_that_list_it_and_no_others(backend):
    schemes = [scheme for name in sprat.formats() for scheme in Scheme.every(name)]
    specs = [WeightSpec.of(scheme, 1, 1, dtype) for scheme in schemes for dtype in SCALE_DTYPES]
    listed = {spec.fields() for spec in specs if backend.runs(spec.scheme)}
    # Every format, and all that differ from one in a single field.
    tried, values = set(), [*range(len(Element)), 16, 32, 48, 64, 128, 256, 512]
    for fields, at, value in itertools.product({s.fields() for s in specs}, range(18), values):
        numbers = [*struct.unpack("3q18h4x", struct.pack("8q", *fields))]
        numbers[3 + at] = value
        tried.add(struct.unpack("8q", struct.pack("3q18h4x", *numbers)))
    refusal, where = torch.ops.sprat.refusal.default, (Element.FP16, backend.device.index or 0)
    assert {fields for fields in tried if not refusal(backend.backend, fields, *where)} == listed


def test_float32_on_a_gpu_falls_back_with_a_warning(gpu):
    layer, x = layer_of(), torch.randn(3, 64)
    expected = layer(x)
    with pytest.warns(RuntimeWarning, match="not float32"):
        torch.testing.assert_close(layer.to(gpu)(x.to(gpu)).cpu(), expected)


@pytest.mark.parametrize("capability", [(8, 6), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)])
@pytest.mark.parametrize(("name", "its_own"), [("sm90a", 9), ("sm100a", 10), ("sm120a", 12)])
def test_an_add_on_is_for_one_family_alone(monkeypatch, name, its_own, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(backends, "find_library", lambda name: None)
    status = backends._probe.__wrapped__(name, torch.device("cuda", 0))
    cause = (
        f"install libsprat-{name}" if capability[0] == its_own else f"capability {its_own}.x, not"
    )
    assert not status.usable and cause in status.detail


WITHOUT_ADD_ON = """
import pathlib, sys, torch, sprat
sprat.runtime.libraries.library_folders = lambda: [pathlib.Path(sys.argv[1])]
layer = sprat.Linear.from_linear(torch.nn.Linear(256, 64).half().cuda())
x = torch.eye(256).half().cuda()
torch.testing.assert_close(layer(x), layer.dequantize().T + layer.bias)
print(sprat.explain(layer))
"""


@pytest.mark.subprocess
def test_hopper_gets_the_add_on_and_works_without_it(gpu, tmp_path):
    if torch.cuda.get_device_capability(gpu) != (9, 0) or not find_library("sm90a"):
        pytest.skip("needs a Hopper GPU and libsprat-sm90a")
    assert sprat.explain(layer_of().to(gpu, torch.float16)).backend == "sm90a"
    for name in ("torch", "cpu", "cuda"):
        shutil.copy(find_library(name), tmp_path)
    explanation = run_python("-c", WITHOUT_ADD_ON, tmp_path, SPRAT_STRICT="1").stdout
    assert explanation.startswith("cuda (")
    assert "not sm90a: it would be faster here; install libsprat-sm90a" in explanation


@pytest.mark.subprocess
def test_import_is_quick_and_starts_nothing():
    run_python(
        "-c",
        """
import sys, time, torch
start = time.process_time()
import sprat
assert time.process_time() - start < 0.2
assert not torch.cuda.is_initialized() and "libsprat" not in open("/proc/self/maps").read()
assert not {"transformers", "torch._dynamo"} & set(sys.modules)
""",
    )


FALL_BACK = """
import warnings, torch, sprat
warnings.simplefilter("always")
layer, x = sprat.Linear.from_linear(torch.nn.Linear(65, 7)), torch.randn(3, 65)
for _ in range(3):
    torch.testing.assert_close(layer(x), x @ layer.dequantize().T + layer.bias)
assert sprat.explain(layer).backend == "reference"
"""


def compiled(source):
    def make(path):
        if not shutil.which("cc"):
            pytest.skip("no C compiler")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-o", path, "-"], input=source, text=True, check=True
        )

    return make


def truncated(path):
    path.write_bytes((find_library("cpu").parent / path.name).read_bytes()[:20000])


@pytest.mark.parametrize("kept", [4, 63, 200, 20000, -1])
def test_a_library_is_seen_to_be_truncated_wherever_it_ends(tmp_path, kept):
    whole, path = find_library("cpu"), tmp_path / "cut.so"
    path.write_bytes(whole.read_bytes()[:kept])
    assert (file_fault(whole), file_fault(path)) == ("", "the file is truncated")


@pytest.mark.subprocess
@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("cpu", truncated, "the file is truncated"),
        ("cpu", compiled("int other;"), "it does not export sprat_backend"),
        ("cpu", compiled("int v = 99; int* sprat_backend() { return &v; }"), "has version 99"),
        ("torch", truncated, "the file is truncated"),
        ("torch", Path.touch, "file too short"),
    ],
    ids=["truncated", "no symbol", "other version", "truncated binding", "empty binding"],
)
def test_a_broken_library_gives_one_warning_and_right_answers(tmp_path, name, make, cause):
    path = tmp_path / f"libsprat_{name}.so"
    make(path)
    folders = f"{tmp_path}:{find_library('torch').parent}"
    errors = run_python("-c", FALL_BACK, SPRAT_BACKEND_PATH=folders, SPRAT_STRICT="0").stderr
    assert errors.count("RuntimeWarning: sprat") == 1 and str(path) in errors and cause in errors


@pytest.mark.subprocess
def test_strict_makes_the_fallback_an_error():
    result = run_python("-c", FALL_BACK, check=False, SPRAT_CPU_ISA="none", SPRAT_STRICT="1")
    assert result.returncode == 1 and "SPRAT_STRICT is set (cpu: SPRAT_CPU_ISA" in result.stderr
