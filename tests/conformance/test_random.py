"""Seeded random problems, with guard bands. SPRAT_TEST_CASES sets how many a format gets."""

import os
import random

import pytest
import torch

from guarded import BAND_BYTES, Bands, run_guarded
from support import integer_input, make_case, schemes_of


def random_size(rng, largest):
    """As often tiny as large, and half of the time at the edge of a likely tile."""
    size = int(largest ** rng.random())
    return max(1, 16 * round(size / 16) + rng.randint(-1, 1)) if rng.random() < 0.5 else size


def test_random_problems_are_exact_and_stay_in_their_buffers(target, format):
    on_gpu = target.device.type == "cuda"
    count = int(os.environ.get("SPRAT_TEST_CASES", 20 if on_gpu else target.size(10, 2)))
    largest = (1200, 3000, 3000) if on_gpu else target.size((80, 300, 900), (40, 100, 300))
    rng = random.Random(f"{target} {format}")
    for _ in range(count):
        scheme, (m, n, k) = rng.choice(schemes_of(format)), (random_size(rng, s) for s in largest)
        options = {
            "bias": rng.random() < 0.5,
            "activation": rng.choice([None, "relu"]),
            "scale_dtype": rng.choice([None, torch.float16, torch.bfloat16]),
        }
        case, x = (
            make_case(target, scheme, n, k, exact=True, **options),
            integer_input(target, m, k),
        )
        gap, offset = rng.choice([0, 0, 3, -k % 16 + 16]), rng.choice([0, 0, 1, 16])
        problem = f"{scheme}, M {m}, N {n}, K {k}, gap {gap}, offset {offset}, {options}"
        y = run_guarded(target.backend, case, x, gap, offset)
        assert torch.equal(y, case.expected(x)), problem
        assert torch.equal(case.layer(x), y), problem


@pytest.mark.parametrize("stray", [BAND_BYTES - 1, BAND_BYTES + 8])
def test_the_bands_notice_one_stray_byte(stray):
    bands = Bands("cpu")
    bands.poisoned(8).zero_()
    assert bands.are_untouched()
    bands.buffers[0][stray] = 0
    assert not bands.are_untouched()
