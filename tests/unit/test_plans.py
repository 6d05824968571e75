import itertools
import random
import re

import pytest

from planner import fit, timings
from planner.candidates import candidates, label_of
from plans import EVEN_WAVES, paths_of, plans_for, schedule_problems
from sprat.formats.scheme import Scheme
from sprat.formats.spec import WeightSpec


def test_every_plan_is_one_that_the_kernels_can_run(scheme):
    draw = random.Random(0)
    problems = [[int(2 ** draw.uniform(0, bits)) for bits in (14, 18, 21)] for _ in range(500)]
    for (_, n, k), plan in zip(problems, plans_for(scheme, problems), strict=True):
        k_tiles = -(-k // 128)
        assert max(plan.workspace, plan.core.workspace) <= 32 << 20
        assert 2 <= plan.window <= plan.stages and plan.shared_bytes <= 227 << 10
        assert plan.split_k <= k_tiles and plan.core.split_k <= 2 * k_tiles
        assert -(-n // 128) % plan.multicast == 0
        if plan.split_k > 1:
            assert plan.clusters == plan.tiles and plan.stream_k_tiles == 0 and plan.multicast == 1
        elif plan.stream_k_tiles:
            # A CTA with nothing to do would write no partial, and its neighbour would hang.
            assert plan.clusters <= plan.stream_k_tiles * k_tiles < 2**32 / plan.clusters
            assert (plan.tiles - plan.stream_k_tiles) % plan.clusters == 0
        else:
            assert 1 <= plan.clusters <= plan.tiles


def test_the_schedule_tests_reach_every_tile_and_every_way_to_divide_the_work(scheme):
    plans = plans_for(scheme, schedule_problems(scheme))
    paths = set().union(*map(paths_of, plans))
    every = candidates("sm90a", WeightSpec.of(scheme, 8192, 8192), 4096)
    assert {plan.tokens for plan in plans} == {8, 16, *every["tokens"]}
    core_tiles = 3 if scheme.format in ("fp8-block", "w4afp8") else 4
    assert len([path for path in paths if path[0] == "cuda"]) == 2 * core_tiles
    assert len([path for path in paths if isinstance(path, str)]) == 5
    assert len({plan.split_k for plan in plans}) >= 6


@pytest.mark.formats("w4a16", "w4a8", "fp8", "mxfp4")
def test_ctas_leave_no_room_for_more_than_the_plan_needs(format):
    """A CTA that starts early would take it, and then share a multiprocessor while others idle."""
    for m, n in itertools.product((16, 32, 48, 64), (4096, 8192, 16384, 28672)):
        plans = candidates("sm90a", WeightSpec.of(Scheme.of(format), n, 8192), m)
        needed = -(-plans["clusters"] * plans["split_k"] // 132)
        has_room = (needed + 1) * plans["shared_bytes"] <= 228 << 10
        # Larger clusters cannot use every multiprocessor, and registers keep more CTAs out.
        assert not has_room[(plans["split_k"] <= 2) & (needed <= 2)].any(), (m, n)


@pytest.mark.parametrize(
    ("m", "n", "k", "tight_split"), [(64, 4096, 14336, 7), (1, 3584, 18944, 8)]
)
def test_pairs_of_large_clusters_leave_places_to_spare(m, n, k, tight_split):
    """The `down` of Llama-8B and of Qwen2.5-7B. A tight fit is fast only on its own."""
    plans = candidates("sm90a", WeightSpec.of(Scheme.of("w4a16"), n, k), m)
    whole_batch = plans[(plans["tokens"] >= m) & (plans["shared_bytes"] > (228 << 10) / 3)]
    assert whole_batch["split_k"].max() == tight_split - 1


def test_very_many_small_tiles_are_dealt_in_even_waves_if_they_would_ask_one_stack_of_memory():
    camping, other = plans_for(Scheme.of("w4a16"), [EVEN_WAVES, (*EVEN_WAVES[:2], 4096)])
    assert (camping.tokens, camping.tiles, camping.clusters) == (16, 401, 201)
    assert (other.tokens, other.tiles, other.clusters) == (16, 401, 401)
    assert camping.stream_k_tiles == other.stream_k_tiles == 0


def test_a_few_megabytes_are_on_their_way_however_many_ctas_ask():
    few, many = plans_for(Scheme.of("w4a16"), [(1, 4096, 4096), (1, 28672, 4096)])
    for plan in (few, many):
        assert 3e6 < plan.clusters * plan.split_k * plan.window * 8192 < 6e6
    assert many.window < few.window < few.stages


def test_ctas_that_would_all_ask_one_stack_of_memory_keep_the_whole_ring_in_flight():
    [plan] = plans_for(Scheme.of("w4a16"), [(1, 27648, 5120)])
    assert plan.split_k == 1 and plan.window == plan.stages > 4


def test_the_timings_are_of_todays_plans():
    """If this fails, sweep again."""
    for problem in timings.read():
        plans = candidates(problem.backend, problem.spec, problem.m)
        assert {*problem.microseconds} <= {*map(label_of, plans)}, problem
        assert label_of(plans[plans["estimate"].argmin()]) in problem.microseconds, problem


@pytest.mark.parametrize("name", fit.HEADERS)
def test_the_fit_mends_poor_constants_and_keeps_good_ones(name, tmp_path, monkeypatch):
    good, header = fit.HEADERS[name].read_text(), tmp_path / "costs.h"
    monkeypatch.setitem(fit.HEADERS, name, header)
    header.write_text(good)
    fit.fit(name, steps=50, afresh=False)
    assert header.read_text() == good

    header.write_text(re.sub("(split|reduction_cta) = 0", r"\1 = 3", good))
    _, held_out = fit.samples_of(name)
    poor = held_out.regret(fit.costs_in(header))
    fit.fit(name, steps=200, afresh=False)
    assert held_out.regret(fit.costs_in(header)) < poor - fit.LEAST_GAIN
