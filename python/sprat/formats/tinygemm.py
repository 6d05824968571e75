"""PyTorch's own int4 layout for NVIDIA's tensor cores, which `_weight_int4pack_mm` reads."""

import torch

_LAYOUT = "int32 of shape [N / 8, K / (16 * inner tiles), 32, inner tiles / 2], for 2, 4 or 8 tiles"


def unpack_tinygemm(packed: torch.Tensor) -> torch.Tensor:
    """The [N, K] uint8 codes, 0 to 15, that `torch._convert_weight_to_int4pack` packed."""
    if packed.dtype != torch.int32 or packed.shape[2:] not in ((32, 1), (32, 2), (32, 4)):
        raise ValueError(
            f"packed must be {_LAYOUT}; got {packed.dtype} of shape {list(packed.shape)}"
        )
    row_tiles, outer, _, words = packed.shape
    nibbles = torch.stack([(packed >> bit & 15).to(torch.uint8) for bit in range(0, 32, 4)], -1)
    # A lane is a row and a pair of inputs. Its word has that pair from each of four runs of eight
    # inputs: the pairs' first codes in the low half, and their second in the high.
    nibbles = nibbles.reshape(row_tiles, outer, 8, 4, words, 2, 4)
    return nibbles.permute(0, 2, 1, 4, 6, 3, 5).reshape(8 * row_tiles, 32 * outer * words)


def dequantize_tinygemm(packed: torch.Tensor, scales_and_zeros: torch.Tensor) -> torch.Tensor:
    """The [N, K] weight, `(code - 8) * scale + zero`, in the type of `scales_and_zeros`.

    That is [K / group size, N, 2], as `torch._weight_int4pack_mm` takes it.
    """
    codes = unpack_tinygemm(packed)
    (n, k), shape = codes.shape, list(scales_and_zeros.shape)
    if (
        not scales_and_zeros.is_floating_point()
        or shape[1:] != [n, 2]
        or not shape[0]
        or k % shape[0]
    ):
        raise ValueError(
            f"scales_and_zeros must be floats of shape [groups, {n}, 2], where groups divides {k}; "
            f"got {scales_and_zeros.dtype} of shape {shape}"
        )
    scales, zeros = scales_and_zeros.float().permute(2, 1, 0).unsqueeze(-1)
    weight: torch.Tensor = (codes.unflatten(1, (shape[0], -1)).float() - 8) * scales + zeros
    return weight.flatten(1).to(scales_and_zeros.dtype)
