"""The operators' outputs without their values, for the meta device and for tracing."""

from collections.abc import Sequence

import torch

from sprat.formats.elements import FLOAT_DTYPES, TOKEN_DTYPES, Element


def check_devices(x: torch.Tensor, *others: torch.Tensor | None) -> None:
    for other in others:
        if other is not None and other.device != x.device:
            raise RuntimeError(
                f"sprat: the layer and the input are on different devices, {other.device} and "
                f"{x.device}"
            )


def linear_output(
    x: torch.Tensor,
    packed: torch.Tensor,
    bias: torch.Tensor | None,
    backend: str,
    spec: list[int],
    activation: int,
    token_scales: torch.Tensor | None = None,
    output: int = 0,
    fixed_scale: torch.Tensor | None = None,
    plan: int = 0,
    gate: Sequence[float] = (),
    *others: object,
) -> torch.Tensor:
    check_devices(x, packed, bias, token_scales)  # One meta tensor is enough to bring a call here.
    dtype = x.dtype if token_scales is None else FLOAT_DTYPES[Element(output)]
    return x.new_empty((*x.shape[:-1], spec[1] // 2 if gate else spec[1]), dtype=dtype)


def product_output(
    x: torch.Tensor, packed: torch.Tensor, home: str, spec: list[int], is_transposed: bool
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], spec[1 if is_transposed else 2]))


def quantized_output(
    x: torch.Tensor, backend: str, element: int
) -> tuple[torch.Tensor, torch.Tensor]:
    values = x.new_empty(x.shape, dtype=TOKEN_DTYPES[Element(element)])
    return values, x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


def dequantized_output(
    packed: torch.Tensor, home: str, spec: list[int], dtype: torch.dtype
) -> torch.Tensor:
    return packed.new_empty(spec[1:3], dtype=dtype)


def looked_up_output(
    ids: torch.Tensor, packed: torch.Tensor, home: str, spec: list[int], dtype: torch.dtype
) -> torch.Tensor:
    check_devices(ids, packed)
    return packed.new_empty((*ids.shape, spec[2]), dtype=dtype)


def experts_output(x: torch.Tensor, *others: object) -> torch.Tensor:
    check_devices(x, *(other for other in others if isinstance(other, torch.Tensor)))
    return x.new_empty(x.shape)
