"""2:4 weights: compressing, pruning, and what is refused."""

import itertools

import pytest
import torch

import sprat
from sprat import ops
from sprat.formats.scheme import Scheme
from support import float_layer, tiny_llama

each_sparse_format = pytest.mark.parametrize(
    "name", [name for name in sprat.formats() if Scheme.of(name).is_sparse]
)
PATTERNS = [pattern for pattern in itertools.product([0, 1], repeat=4) if sum(pattern) <= 2]


def two_of_four(n, k):
    """All six patterns, and quads with one non-zero or none."""
    mask = torch.tensor(PATTERNS)[torch.randint(len(PATTERNS), (n, k))].flatten(1)[:, :k]
    return (mask * torch.randint(1, 4, (n, k)) * (2 * torch.randint(2, (n, k)) - 1)).float()


def test_the_compressed_form_means_what_the_docs_say():
    values, positions = ops.compress_2_4(torch.tensor([[0, 5, 0, 6, 0, 0, 7, 8, 0, 9]]))
    assert values.tolist() == [[5, 6, 7, 8, 0, 9]]
    assert positions.tolist() == [[0b11_10_11_01, 0b01_00_01_00]]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.float8_e4m3fn]
)
def test_compressing_loses_nothing(request, device, dtype):
    device = request.getfixturevalue("gpu") if device == "cuda" else device
    for k in (1, 2, 4, 7, 8, 9, 203):
        dense = two_of_four(40, k)
        dense = dense.T.contiguous().to(device, dtype).T
        restored = ops.decompress_2_4(*ops.compress_2_4(dense), k)
        assert restored.dtype == dtype and torch.equal(restored.float(), dense.float())


def test_compressing_never_prunes():
    dense = two_of_four(5, 16)
    dense[3, 8:11] = torch.tensor([1, torch.nan, 1])
    with pytest.raises(ValueError, match="row 3 has more than two non-zeros among columns 8 to 11"):
        ops.compress_2_4(dense)


def test_a_malformed_compressed_matrix_is_refused():
    values, positions = ops.compress_2_4(two_of_four(3, 16))
    for arguments, words in [
        ((values[:, :7], positions), "two columns a quad"),
        ((values, positions[:2]), r"positions must be torch.uint8 of shape \[3, 2\]"),
        ((values, positions | 0x30), "first index is not below its second"),
        ((values, positions, 12), "columns must be 13 to 16"),
    ]:
        with pytest.raises(ValueError, match=words):
            ops.decompress_2_4(*arguments)


@each_sparse_format
def test_a_weight_that_is_2_4_keeps_its_pattern(name):
    weight = two_of_four(24, 203)
    found = sprat.Linear.from_linear(float_layer(weight), name).dequantize()
    assert torch.equal(found != 0, weight != 0)
    torch.testing.assert_close(found, weight, rtol=0, atol=0 if name == "w16a16-2:4" else 0.4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_magnitude_pruning_keeps_the_largest_two_to_the_bit(dtype):
    weight = torch.tensor([[1.001, -3, 2.002, 0.5, 4, 4, -4, 4, 0.1]], dtype=dtype)
    layer = sprat.Linear.from_linear(float_layer(weight), "w16a16-2:4", prune="magnitude")
    assert torch.equal(layer.dequantize(), weight * torch.tensor([0, 1, 1, 0, 1, 1, 0, 0, 1]))


@each_sparse_format
def test_pruning_must_be_asked_for(name):
    model = tiny_llama()
    with pytest.raises(ValueError, match="cannot quantize .*q_proj: the weight is not 2:4"):
        sprat.quantize(model, name)
    assert not any(isinstance(module, sprat.Linear) for module in model.modules())
    with pytest.raises(ValueError, match='prune="magnitude"'):
        sprat.Linear.from_linear(torch.nn.Linear(8, 8), name)


def test_bad_pruning_options_are_named():
    linear = torch.nn.Linear(8, 8)
    with pytest.raises(ValueError, match="w4a16 is dense"):
        sprat.Linear.from_linear(linear, prune="magnitude")
    with pytest.raises(ValueError, match="prune must be 'magnitude' or None"):
        sprat.Linear.from_linear(linear, "fp8-2:4", prune=True)
    with pytest.raises(ValueError, match="as fp16, holds NaN or infinity"):
        sprat.Linear.from_linear(float_layer(torch.eye(4) * 1e5), "w16a16-2:4", element="fp16")


def test_positions_out_of_order_are_never_loaded():
    layer = sprat.Linear.from_linear(float_layer(two_of_four(4, 16)), "w4a16-2:4")
    state = layer.state_dict()
    state["weight_positions"][2, 1] = 0x45
    with pytest.raises(RuntimeError, match="weight_positions holds a quad"):
        layer.load_state_dict(state)
