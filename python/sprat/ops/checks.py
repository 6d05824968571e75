"""Checks that the operators share."""

import torch

from sprat.runtime.operators import check_float


def check_activations(x: torch.Tensor) -> None:
    check_float(x.dtype)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x needs a last dimension that is not empty; got shape {list(x.shape)}")


def check_tensor(
    tensor: torch.Tensor,
    name: str,
    dtypes: list[torch.dtype],
    shape: list[int],
    device: torch.device,
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.dtype not in dtypes or list(tensor.shape) != shape or tensor.device != device:
        raise ValueError(
            f"{name} must be {' or '.join(map(str, dtypes))} of shape {shape} on {device}; "
            f"got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
        )
