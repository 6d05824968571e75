import pytest
import torch

import sprat
from sprat.nn.plans import check_degree, splits_of
from support import TESTS, run_distributed, tiny_llama
from tiny_models import tiny_model


@pytest.mark.subprocess
def test_processes_give_the_single_process_answers():
    result = run_distributed(TESTS / "models" / "sharded_worker.py", 4)
    assert result.stdout.count("checked rank") == 4


def test_a_refusal_lists_the_degrees_that_work():
    linear = torch.nn.Linear(29568, 8, device="meta")
    model = torch.nn.Sequential(sprat.Linear.from_linear(linear, group_size=128))
    words = "8 ways: 0 has 29568 inputs, and groups of 16 .* are 1, 2, 3, 4, 6, 7, 11, 12, 14, 21,"
    with pytest.raises(ValueError, match=words):
        check_degree(model, splits_of(model, {"0": "row"}), 8)


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({"q_proj": "rows"}, "must be 'column' or 'row'"),
        ({"norm": "row"}, "'norm', which is no linear layer"),
        (None, "cannot split model.layers.0.self_attn.sinks"),
    ],
)
def test_bad_plans_are_refused(plan, words):
    model = tiny_llama()
    model.model.layers[0].self_attn.sinks = torch.nn.Parameter(torch.zeros(4))
    with pytest.raises(ValueError, match=words):
        splits_of(model, plan)


def test_a_model_that_counts_its_own_heads_is_refused():
    with pytest.raises(ValueError, match="self_attn: its code takes num_heads"):
        splits_of(tiny_model("causal", "stablelm"), None)


def test_only_a_mesh_is_taken():
    with pytest.raises(TypeError, match="must be a DeviceMesh; got int"):
        sprat.shard(tiny_llama(), 2)
