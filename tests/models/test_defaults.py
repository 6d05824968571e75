"""What stays in float unless the user says otherwise."""

import re

import pytest
import torch
import transformers

import sprat
from tiny_models import tiny_model


def float_layers(model):
    names = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return {re.sub(r".*\.\d+\.", "", name) for name in names}


@pytest.mark.parametrize(
    ("task", "kind", "names"),
    [
        ("classifier", "bert", "classifier"),
        ("classifier", "roberta", "classifier.dense classifier.out_proj"),
        ("classifier", "distilbert", "pre_classifier classifier"),
        ("classifier", "llama", "score"),
        ("classifier", "t5", "classification_head.dense classification_head.out_proj"),
        ("masked", "bert", "cls.predictions.transform.dense cls.predictions.decoder"),
        ("seq2seq", "t5", "lm_head"),
        ("ctc", "wav2vec2", "lm_head"),
        ("speech", "whisper", "proj_out"),
        ("vision", "vit", "classifier"),
        ("causal", "jamba", "lm_head feed_forward.router mamba.dt_proj"),
        ("causal", "qwen2_moe", "lm_head mlp.shared_expert_gate"),
        pytest.param(
            *("causal", "dbrx", "lm_head ffn.router.layer"),
            marks=pytest.mark.filterwarnings("ignore:.*DbrxExpertGLU.*left in float"),
        ),
        ("causal", "hunyuan_v1_moe", "lm_head mlp.gate.wg"),
    ],
)
def test_heads_and_routers_stay_in_float(task, kind, names):
    model = tiny_model(task, kind)
    # In newer versions of transformers, Jamba's router is no linear layer.
    absent = {"feed_forward.router"} - float_layers(model)
    assert float_layers(sprat.quantize(model)) == set(names.split()) - absent
    assert not float_layers(sprat.quantize(tiny_model(task, kind), skip=[]))


def test_names_add_to_the_default_and_a_wrapper_hides_no_head():
    config = tiny_model("masked", "bert").config
    wrapper = torch.nn.ModuleDict({"reader": transformers.BertForQuestionAnswering(config)})
    sprat.quantize(wrapper, skip=["query"])
    assert float_layers(wrapper) == {"reader.qa_outputs", "attention.self.query"}


def test_quantized_weights_count_as_parameters():
    model = tiny_model("causal", "llama")
    total = model.num_parameters()
    assert sprat.quantize(model).num_parameters() == total
    trainable = sum(parameter.numel() for parameter in model.parameters())
    assert model.num_parameters(only_trainable=True) == trainable < total
