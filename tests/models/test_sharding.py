import pytest
import torch

import sprat
from sprat.formats.slicing import input_share, output_share
from sprat.formats.weights import dequantize_weight
from sprat.nn.plans import check_degree, splits_of
from support import TESTS, options_of, run_distributed, tiny_llama


@pytest.mark.subprocess
@pytest.mark.parametrize("processes", [2, 4])
def test_processes_give_the_single_process_answers(processes):
    result = run_distributed(TESTS / "models" / "sharded_worker.py", processes)
    assert result.stdout.count("checked rank") == processes


def test_shares_hold_exactly_the_weights_of_the_whole(scheme):
    k = 288 if scheme.group_size else 108
    stored = sprat.Linear.from_linear(torch.nn.Linear(k, 6), **options_of(scheme))._stored()
    for dim, share in enumerate([output_share, input_share]):
        parts = [share(stored, index, 3) for index in range(3)]
        for part in parts:
            part.validate()
        assert torch.equal(
            torch.cat([*map(dequantize_weight, parts)], dim), dequantize_weight(stored)
        )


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


def test_only_a_mesh_is_taken():
    with pytest.raises(TypeError, match="must be a DeviceMesh; got int"):
        sprat.shard(tiny_llama(), 2)
