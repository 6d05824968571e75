import pytest
import torch

import sprat
from sprat import ops

each_tiling = pytest.mark.parametrize("inner_tiles", [2, 4, 8])


def packed_by_torch(codes, inner_tiles):
    return torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], inner_tiles)


@each_tiling
def test_tinygemm_weights_are_recovered_on_any_device(gpu, inner_tiles):
    for n, k in [(8, 128), (72, 1152), (4096, 4096)]:
        codes = torch.randint(16, (n, k), dtype=torch.uint8, device=gpu)
        packed = packed_by_torch(codes, inner_tiles)
        assert torch.equal(ops.unpack_tinygemm(packed), codes)
        assert torch.equal(ops.unpack_tinygemm(packed.cpu()), codes.cpu())


@each_tiling
@pytest.mark.parametrize("group_size", [32, 64, 128, 256])
def test_a_dequantized_tinygemm_weight_is_what_tinygemm_multiplies_by(gpu, inner_tiles, group_size):
    packed = packed_by_torch(
        torch.randint(16, (64, 512), dtype=torch.uint8, device=gpu), inner_tiles
    )
    groups = torch.randn(512 // group_size, 64, 2, device=gpu).bfloat16()
    expected = torch._weight_int4pack_mm(
        torch.eye(512, device=gpu).bfloat16(), packed, group_size, groups
    )
    assert torch.equal(ops.dequantize_tinygemm(packed, groups), expected.T)


@each_tiling
def test_each_tinygemm_nibble_is_in_the_place_of_a_tensor_core_operand(inner_tiles):
    codes = torch.randint(16, (16, 256))
    packed = torch.zeros(2, 16 // inner_tiles, 32, inner_tiles // 2, dtype=torch.int64)
    for n, k in torch.cartesian_prod(torch.arange(16), torch.arange(256)).tolist():
        outer, within = divmod(k, 16 * inner_tiles)
        place = (n // 8, outer, n % 8 * 4 + k % 8 // 2, within // 32)
        packed[place] |= codes[n, k] << k % 2 * 16 + k % 32 // 8 * 4
    groups = torch.randn(2, 16, 2)
    scales, zeros = groups.repeat_interleave(128, 0).permute(2, 1, 0)
    assert torch.equal(ops.dequantize_tinygemm(packed.int(), groups), (codes - 8) * scales + zeros)


def test_what_is_not_a_tinygemm_weight_is_refused():
    packed = torch.zeros(1, 2, 32, 4, dtype=torch.int32)
    for wrong in (packed.byte(), packed[0], packed[..., :3]):
        with pytest.raises(ValueError, match="packed must be int32 of shape"):
            ops.unpack_tinygemm(wrong)
    for groups in (
        torch.ones(2, 9, 2),
        torch.ones(3, 8, 2),
        torch.ones(0, 8, 2),
        torch.ones(2, 8, 2).int(),
    ):
        with pytest.raises(ValueError, match=r"\[groups, 8, 2\], where groups divides 256"):
            ops.dequantize_tinygemm(packed, groups)


def test_activations_that_a_layer_cannot_take_are_refused():
    def layer(format):
        return sprat.Linear.from_linear(torch.nn.Linear(32, 8), format)

    x = ops.quantize_activations(torch.randn(3, 32), "int8")
    for arguments, error, words in [
        ((x, layer("w4a4")), ValueError, "this w4a4 layer takes int4 activations, not int8"),
        ((x, layer("w4a16")), ValueError, "takes unquantized activations"),
        ((x.values, layer("w8a8")), TypeError, "expected QuantizedActivations"),
        ((x._replace(values=x.values.float()), layer("w8a8")), TypeError, "must be torch.int8"),
        ((x._replace(scales=x.scales[:2]), layer("w8a8")), ValueError, r"of shape \[3, 1\]"),
        ((x._replace(values=x.values[:, 1:]), layer("w8a8")), RuntimeError, "must be 32, not 31"),
    ]:
        with pytest.raises(error, match=words):
            ops.linear(*arguments)
    with pytest.raises(TypeError, match="dtype must be float16"):
        ops.linear(x, layer("w8a8"), dtype=torch.int32)


def test_what_cannot_be_rounded_is_refused():
    with pytest.raises(ValueError, match="element must be 'int8' or 'int4' or 'e4m3' or 'e5m2'"):
        ops.quantize_activations(torch.ones(4), "fp8")
    with pytest.raises(TypeError, match="not torch.int64"):
        ops.quantize_activations(torch.arange(4), "int8")
    with pytest.raises(ValueError, match="not empty"):
        ops.quantize_activations(torch.ones(4, 0), "int8")
