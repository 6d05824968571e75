"""A format for each layer."""

import re

import pytest
import transformers

import sprat
from sprat.nn.packed import PackedLayer
from support import tiny_llama
from tiny_models import tiny_mixture


def formats_in(model):
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLayer):
            scheme = layer._spec.scheme
            found.setdefault(f"{scheme.format} {scheme.group_size}", set()).add(
                re.sub(r".*\.", "", name)
            )
    return found


def test_the_first_name_that_matches_decides_wherever_the_star_stands(tmp_path):
    formats = {"*": "w4a16", "down_proj": {"format": "w8a16", "group_size": 64}, "mlp": "fp8"}
    (model := tiny_llama()).save_pretrained(tmp_path)
    config = sprat.SpratConfig(formats, group_size=32)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert (
        formats_in(loaded)
        == formats_in(sprat.quantize(model, formats, group_size=32))
        == {
            "w4a16 32": {"q_proj", "k_proj", "v_proj", "o_proj"},
            "w8a16 64": {"down_proj"},
            "fp8 None": {"gate_proj", "up_proj"},
        }
    )


def test_without_a_star_the_rest_stays_in_float_and_a_head_can_be_named():
    model = sprat.quantize(tiny_llama(), {"lm_head": "w8a16", "layers.0.*.q_proj": "fp8"})
    assert formats_in(model) == {"w8a16 128": {"lm_head"}, "fp8 None": {"q_proj"}}


def test_the_two_weights_of_experts_may_differ():
    model = sprat.quantize(tiny_mixture("qwen2_moe"), {"experts.down_proj": "w8a16", "mlp": "nf4"})
    assert formats_in(model) == {
        "w8a16 128": {"down_proj"},
        "nf4 64": {"gate_up_proj", "gate_proj", "up_proj", "down_proj"},
    }


@pytest.mark.parametrize(
    ("formats", "options", "words"),
    [
        ({"*": "w4a16", "dwon_proj": "fp8"}, {}, "'dwon_proj', which is no float linear layer"),
        ({"*": "w4a16", "down_proj": "w5"}, {}, "unknown format 'w5'"),
        ({"*": {"group_size": 32}}, {}, "name no format"),
        (
            {"*": "fp8", "q_proj": "w8a8"},
            {"group_size": 32},
            "none of the formats takes group_size",
        ),
        ({"down_proj": "fp8"}, {}, "only one of its two weights"),
        ({}, {}, "one or more names"),
    ],
)
def test_what_makes_no_sense_is_named(formats, options, words):
    model = tiny_mixture("mixtral")
    with pytest.raises(ValueError, match=words):
        sprat.quantize(model, formats, **options)
    assert not formats_in(model)
