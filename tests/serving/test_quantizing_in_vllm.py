"""Float checkpoints, quantized as they load."""

import pytest

import sprat
from engines import DEVICE, SAME, assert_refused, engine, error_against, llama, model_in, sprats_log
from test_other_tools import layers_of

# A sum in another order can tip an input to the next code.
ROUNDED_INPUTS = 0.03


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({}, 8),
        ({"format": "nvfp4a16"}, 8),
        ({"format": "w8a16", "group_size": 32, "skip": ["k_proj", "layers.1.mlp"]}, 8),
        ({"format": "w4a16-2:4", "prune": "magnitude", "skip": []}, 9),
        ({"format": "w8a8", "rotate": True}, 8),
        ({"format": "nf4", "embeddings": "w3a16"}, 9),
        ({"format": {"*": "w4a16", "k_proj": "w8a16", "lm_head": "fp6"}}, 13),
        ({"embeddings": True, "skip": ["lm_head"]}, 9),
    ],
    ids=str,
)
def test_it_gives_what_quantize_does(options, layers, tmp_path):
    model = llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    sprat.quantize(model.to(DEVICE), **options)
    with engine(tmp_path, quantization="sprat", additional_config={"sprat": options}) as llm:
        assert len(layers_of(model_in(llm))) == layers
        assert error_against(model, llm) < (ROUNDED_INPUTS if "w8a8" in str(options) else SAME)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "w3"}, "unknown format 'w3'"),
        ({"format": "w4a4"}, "w4a4 ruins most models unless it is calibrated"),
        ({"fromat": "fp8"}, "options for sprat .*fromat"),
        ("fp8", "options for sprat are 'fp8'"),
        ({"skip": ["lm_haed"]}, "'lm_haed', which is not in the model"),
        ({"format": "fp8-2:4"}, "cannot load model.layers.0.*not 2:4"),
    ],
)
def test_bad_options_are_named(options, words, tmp_path):
    llama().save_pretrained(tmp_path)
    assert_refused(words, tmp_path, additional_config={"sprat": options})


def test_a_layer_with_no_kernel_stays_in_float(tmp_path, monkeypatch):
    monkeypatch.setattr("sprat.vllm.receiver.best_backend", lambda *_: "reference")
    (model := llama()).save_pretrained(tmp_path)
    with sprats_log() as lines, engine(tmp_path, quantization="sprat") as llm:
        assert error_against(model.to(DEVICE), llm) < SAME
    assert sum("leaves some layers in float" in line for line in lines) == 1
