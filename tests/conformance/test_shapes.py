"""Any N, K and M, and any way of laying out the input. All match the reference to the bit."""

import random

import pytest
import torch

from support import VIEWS, integer_input, make_case, normal_input, run_poisoned, schemes_of

# Both sides of every tile's edge.
TOKENS = [0, 1, 2, 3, 5, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 96, 97, 128, 129, 192, 193, 256, 257]


@pytest.mark.native
def test_one_layer_takes_every_batch_size(target, format):
    on_cpu = target.backend == "cpu"  # There, a long K reaches nothing that a short one does not.
    for n, k in (
        target.size([(12, 1056), (192, 576)], emulated=[(70, 136)])
        if on_cpu
        else [(12, 7392), (192, 576), (768, 576), (192, 10944)]
    ):
        case, x = make_case(target, format, n, k, exact=True), integer_input(target, 600, k)
        expected = case.expected(x)
        for m in [*TOKENS, 600]:
            assert torch.equal(run_poisoned(case.layer, x[:m]), expected[:m]), (m, n, k)


@pytest.mark.backends("sm120a", "sm120a_mock")
def test_layers_wide_enough_for_each_tile_of_12x(target, format):
    for m, n in [(9, 100), (20, 4100), (70, 4100), (390, 4100)]:
        for k in (128, 1112):
            make_case(target, format, n, k, exact=True).check_exact(integer_input(target, m, k))


def test_every_option_with_a_short_last_group(target, format):
    n, k = target.size((330, 1112), emulated=(70, 344))
    for scheme in schemes_of(format):
        case = make_case(target, scheme, n, k, exact=True)
        for m in target.size((1, 16, 30, 64, 300), emulated=(3, 33)):
            case.check_exact(integer_input(target, m, k))


def test_tiny_and_odd_sizes(target, format):
    for n, k in [(1, 1), (1, 7), (3, 9), (65, 33), (129, 127), (257, 129)]:
        case = make_case(target, schemes_of(format, [32])[0], n, k, exact=True)
        for m in (1, 7, 70):
            case.check_exact(integer_input(target, m, k))


@pytest.mark.native
def test_k_around_the_depth_of_the_pipeline(target, format):
    for k_tiles in range(1, 11):
        case = make_case(target, format, 128, 128 * k_tiles, exact=True)
        for m in (1, target.size(64, emulated=5)):
            case.check_exact(integer_input(target, m, 128 * k_tiles))


def test_views_give_what_a_contiguous_copy_gives(target, format):
    for view in VIEWS:
        case = make_case(target, format, 72, 200, exact=True)
        case.check_exact(VIEWS[view](lambda *shape: integer_input(target, *shape), 200))


def test_nothing_beside_the_input_is_read(target, format):
    for k in (72, 77):
        surrounded = torch.full((12, 256), torch.nan, device=target.device, dtype=target.dtype)
        x = surrounded[1:6, 8 : 8 + k].copy_(integer_input(target, 5, k))
        make_case(target, format, 40, k, exact=True).check_exact(x)


@pytest.mark.native
def test_an_earlier_calls_nan_does_not_leak(target, format):
    """Tiles that are not full keep whatever the last kernel left in the rest of their memory."""
    case = make_case(target, format, 384, 1024, exact=True)
    for m in target.size((3, 11, 40, 130, 385), emulated=(3, 11)):
        case.layer(integer_input(target, target.size(512, emulated=16), 1024).fill_(torch.nan))
        case.check_exact(integer_input(target, m, 1024))


def test_random_problems(target, format):
    for seed in range(4):
        draw = random.Random(seed)
        largest = target.size(900 if target.backend == "cpu" else 9000, emulated=500)
        for _ in range(target.size(12, emulated=2)):
            n, k, m = (
                int(limit ** draw.uniform(0.3, 1)) for limit in (largest, largest, largest / 5)
            )
            exact = draw.random() < 0.5
            case = make_case(
                *(target, draw.choice(schemes_of(format)), n, k),
                bias=draw.random() < 0.5,
                scale_dtype=draw.choice([torch.float16, torch.bfloat16]),
                exact=exact,
            )
            if exact:
                case.check_exact(integer_input(target, m, k))
            else:
                case.check_close(normal_input(target, m, k))
