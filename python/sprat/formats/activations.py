"""The functions that a layer can apply to its output."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

# In the order of SpratActivation in kernels/abi/sprat.h.
ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda y: y,
    "relu": F.relu,
    "relu2": lambda y: F.relu(y).square(),
    "gelu": F.gelu,
    "silu": F.silu,
}


def activation_number(name: str | None) -> int:
    names = list(ACTIVATIONS)
    if name not in names:
        raise ValueError(f"activation must be one of {names}; got {name!r}")
    return names.index(name)


def through_activation(name: str, y: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """The gradient of an activation's input `y`, from that of its output."""
    if name in ("relu", "relu2"):
        return grad * (y > 0 if name == "relu" else 2 * y.relu())
    if name == "silu" and torch.is_grad_enabled():  # silu_backward has no derivative of its own.
        gate = y.sigmoid()
        return grad * gate * (1 + y * (1 - gate))
    backward = torch.ops.aten.gelu_backward if name == "gelu" else torch.ops.aten.silu_backward
    return backward(grad, y)  # type: ignore[no-any-return]
