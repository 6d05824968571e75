"""Rounding, range and repeatability."""

import itertools

import pytest
import torch

import sprat
from sprat.formats.elements import dtype_name
from sprat.formats.nibbles import pack_nibbles
from sprat.formats.stored import CODES, SCALES, ZEROS, StoredWeight, WeightSpec
from sprat.formats.table import FORMATS
from support import Case, float_layer, make_case, normal_input, run_python


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("m", [1, 20, 130])
def test_errors_are_those_of_rounding(target, format, scale_dtype, m):
    case = make_case(target, format, 264, 4096, scale_dtype=scale_dtype)
    case.check_close(normal_input(target, m, 4096))


def test_every_code_and_zero_point_in_every_place_of_a_word(target):
    channel, column = torch.arange(512)[:, None], torch.arange(128)
    scale_dtype = torch.float16 if target.dtype == torch.float16 else torch.bfloat16
    tensors = {
        CODES: pack_nibbles(((channel // 2 + column * 5) % 16).to(torch.uint8)),
        ZEROS: (channel // 32).to(torch.uint8),
        SCALES: (torch.randn(512, 1) * 2.0 ** torch.randint(-20, 8, (512, 1))).to(scale_dtype),
    }
    stored = StoredWeight(WeightSpec("w4a16", 512, 128, 128, True, scale_dtype), tensors)
    stored = stored.to(target.device)
    identity = torch.eye(128, device=target.device, dtype=target.dtype)
    case = Case(sprat.Linear(stored, None, target.dtype), stored)
    for rows in (identity, *identity.split(2)):
        case.check_exact(rows)


@pytest.mark.parametrize("exponent", [-80, -20, 0, 25])
@pytest.mark.parametrize("zero_point", [False, True])
def test_the_whole_range_of_bfloat16_scales(target, format, zero_point, exponent):
    if target.dtype == torch.float16:
        pytest.skip("such weights do not fit float16")
    stored = make_case(target, format, 256, 128, zero_point=zero_point).stored
    stored.tensors[SCALES].uniform_(1, 1.99).mul_(2.0**exponent)
    case = Case(sprat.Linear(stored, None, target.dtype), stored)
    identity = torch.eye(128, device=target.device, dtype=target.dtype)
    for rows in (identity, identity[:5]):
        case.check_exact(rows)


def test_packing_loses_nothing(backend, format):
    sizes = [(1, 1), (12, 128), (131, 577)]
    for (n, k), group_size, zero_point in itertools.product(
        sizes, FORMATS[format].group_sizes, [False, True]
    ):
        case = make_case(
            backend, format, n, k, group_size=group_size, zero_point=zero_point, bias=False
        )
        torch.testing.assert_close(
            dict(case.layer.state_dict()), case.stored.tensors, rtol=0, atol=0
        )


@pytest.mark.parametrize("group_size", [128, None])
@pytest.mark.parametrize("m", [1, 70])
def test_a_sum_that_would_overflow_float16_before_scaling(backend, format, group_size, m):
    weight = torch.full((16, 4096), 0.006, device=backend.device, dtype=torch.float16)
    layer = sprat.Linear.from_linear(float_layer(weight), format, group_size=group_size)
    y = layer(torch.full((m, 4096), 1000.0, device=backend.device, dtype=torch.float16))
    torch.testing.assert_close(y, torch.full_like(y, 24576), rtol=2e-3, atol=0)


@pytest.mark.parametrize("zero_point", [False, True])
def test_zero_groups_rows_and_tokens_give_zeros(target, format, zero_point):
    weight = normal_input(target, 8, 256)
    weight[2] = weight[5, :128] = 0
    x = normal_input(target, 3, 256)
    x[0] = x[1, 128:] = 0
    y = sprat.Linear.from_linear(float_layer(weight), format, zero_point=zero_point)(x)
    zero = torch.zeros_like(y, dtype=torch.bool)
    zero[0] = zero[:, 2] = zero[1, 5] = True
    assert y.isfinite().all() and torch.equal(y == 0, zero)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_token_spoils_only_itself(target, format, bad):
    layer = make_case(target, format, 70, 300).layer
    x = normal_input(target, 9, 300)
    clean = layer(x)
    x[4, 299] = bad
    y, others = layer(x), [0, 1, 2, 3, 5, 6, 7, 8]
    assert not y[4].isfinite().any() and torch.equal(y[others], clean[others])


@pytest.mark.parametrize(
    "bias_dtype", [torch.float16, torch.bfloat16, torch.float32], ids=dtype_name
)
def test_bias_of_any_float_type(target, format, bias_dtype):
    case = make_case(target, format, 37, 2048)
    case.layer.bias.data = torch.randn(74, device=target.device).to(bias_dtype)[::2]
    case.check_close(normal_input(target, 5, 2048))


@pytest.mark.parametrize("m", [1, 40])
def test_200_calls_with_a_split_k_give_the_same_bits(target, format, m):
    layer, x = make_case(target, format, 128, 8192).layer, normal_input(target, m, 8192)
    outputs = torch.stack([layer(x) for _ in range(200)])
    assert (outputs == outputs[0]).all()


REPEAT = """
import sys, torch, sprat
backend, path = sys.argv[1:]
layer, x, y = torch.load(path, weights_only=False)
torch.set_num_threads(1)
with sprat.use_backend(backend):
    assert torch.equal(layer(x), y)
"""


@pytest.mark.subprocess
def test_another_process_gives_the_same_bits(backend, format, tmp_path):
    layer, x = make_case(backend, format, 128, 8192).layer, normal_input(backend, 5, 8192)
    torch.save((layer, x, layer(x)), tmp_path / "call.pt")
    run_python("-c", REPEAT, backend.backend, tmp_path / "call.pt")
