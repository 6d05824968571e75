"""Exports open with transformers and compressed-tensors, in a process that has no sprat."""

import os

import pytest
import torch

import sprat
from support import logits_of, options_of, relative_error, run_python, tiny_llama
from tiny_models import tiny_mixture

READER = """
import pathlib, sys, torch, transformers

load = transformers.AutoModelForCausalLM.from_pretrained
for folder in pathlib.Path(sys.argv[1]).iterdir():
    model, found = load(folder, output_loading_info=True)
    assert not any(found.values()), found
    torch.save(model(torch.arange(24).view(2, 12)).logits.detach(), folder / "logits.pt")
assert "sprat" not in sys.modules
"""
# It divides a token's largest int8 input by 127.5, and decodes MX and NVFP4 to bf16.
ALLOWED = {"w8a8": 0.02, "mxfp4a16": 0.01, "nvfp4a16": 0.01}


@pytest.mark.filterwarnings("ignore:sprat. transformers reads no zero points")
def test_they_give_the_same_logits(tmp_path):
    models = {"experts": sprat.quantize(tiny_mixture("qwen3_moe"))}
    for format in ("w4a16", "w8a16", "fp8", "w4afp8", "w4a16-2:4", *ALLOWED):
        dtype = torch.bfloat16 if "fp4" in format else torch.float32
        model = tiny_llama(dtype, hidden_size=128, intermediate_size=256, num_hidden_layers=1)
        models[format] = sprat.quantize(
            model, **options_of(format), calibration=False, rotate=False
        )
    for name, model in models.items():
        sprat.export(model, tmp_path / name)
    path = os.pathsep.join(os.environ[name] for name in ("SPRAT_TEST_READER", "PYTHONPATH"))
    run_python("-c", READER, tmp_path, PYTHONPATH=path)
    for name, model in models.items():
        error = relative_error(torch.load(tmp_path / name / "logits.pt"), logits_of(model))
        assert error < ALLOWED.get(name, 1e-5), name
