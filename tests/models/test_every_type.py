"""Tiny models of transformers' types, through quantizing, both savers and both loaders.

SPRAT_TEST_TYPES=all takes every causal type, in place of a seeded sample.
"""

import copy
import itertools
import os
import random

import pytest
import torch

import sprat
from support import relative_error
from tiny_models import TASKS, output_of, tiny_model

# Each has something of its own: ties, buffers, parametrizations, or code that touches weights.
ALWAYS = "bamba falcon falcon_mamba granitemoehybrid mamba2 mixtral rwkv xlnet xlstm zamba2"
FP32_ONLY = ("deepseek_v4", "xlnet", "xlstm")  # Their own code fails in bf16.
OTHERS = {
    "masked": "bert albert deberta-v2 distilbert modernbert mpnet nomic_bert roberta xlm-roberta",
    "classifier": "bert electra gpt2 llama t5",
    "seq2seq": "bart t5 m2m_100 marian mbart mt5 pegasus switch_transformers t5gemma",
    "ctc": "wav2vec2 data2vec-audio hubert sew unispeech wav2vec2-conformer wavlm",
    "speech": "whisper moonshine speech_to_text",
    "vision": "dinov2 beit clip convnext deit segformer siglip vit",
}


WAYS = {
    "default": (torch.float32, {}),
    "heads too": (torch.bfloat16, {"skip": []}),
    "embeddings too": (torch.float32, {"embeddings": True}),
}


def cases():
    others = [(task, kinds.split()) for task, kinds in OTHERS.items()]
    causal = [kind for kind in TASKS["causal"] if kind not in ALWAYS.split()]
    if is_sample := os.environ.get("SPRAT_TEST_TYPES") != "all":
        causal, others = random.Random(0).sample(causal, 3), [(t, k[:1]) for t, k in others]
    tasks = [("causal", ALWAYS.split() + causal), *others]
    kinds = [(task, kind) for task, kinds in tasks for kind in kinds if kind in TASKS[task]]
    pairs = zip(kinds, itertools.cycle(WAYS)) if is_sample else itertools.product(kinds, WAYS)
    return [(*kind, way) for kind, way in pairs]


def layers_of(model):
    modules = model.named_modules(remove_duplicate=False)
    return {
        name: repr(module)
        for name, module in modules
        if isinstance(module, sprat.Linear | sprat.Experts | sprat.Embedding)
    }


def has_plain_table(task, model):
    """Of tokens: one, which computes no more than a look-up."""
    if task in ("ctc", "vision"):
        return False
    kind = type(model.get_input_embeddings()).__name__
    return kind not in ("ModuleList", "InklingNormedEmbedding")


@pytest.mark.filterwarnings("ignore:sprat. no kernel computes what")
@pytest.mark.parametrize(("task", "kind", "way"), cases())
def test_every_way_gives_the_quantized_models_output(task, kind, way, tmp_path):
    dtype, options = WAYS[way]
    try:
        built = tiny_model(task, kind)
    except ImportError as error:
        pytest.skip(" ".join(str(error).split()[:8]))
    dtype = torch.float32 if kind in FP32_ONLY else dtype
    built.save_pretrained(tmp_path / "float")
    open_as = type(built).from_pretrained
    floats = open_as(tmp_path / "float", dtype=dtype)
    if "embeddings" in options and not has_plain_table(task, floats):
        with pytest.raises(ValueError, match="no float embedding of tokens"):
            sprat.quantize(floats, **options)
        return
    model = sprat.quantize(copy.deepcopy(floats), "w8a16", **options)
    expected = output_of(model)
    if dtype == torch.float32:
        assert 0 < relative_error(expected, output_of(floats)) < 0.2

    config = sprat.SpratConfig("w8a16", **options)
    others = [open_as(tmp_path / "float", dtype=dtype, quantization_config=config)]
    sprat.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs", max_shard_size="300KB")
    others += [
        load(tmp_path / name) for load in (sprat.load, open_as) for name in ("ours", "theirs")
    ]
    for other in others:
        assert type(other) is type(model) and layers_of(other) == layers_of(model)
        assert other.num_parameters() == model.num_parameters()
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        for parameter in other.parameters():  # BLAS sums an unaligned weight in another order.
            parameter.data = parameter.data.clone()
        assert torch.equal(output_of(other), expected)
