"""An activation that AWQ has scaled, where it had no layer before it to fold the scales into."""

import torch
from torch import nn


class ScaledActivation(nn.Module):
    """Divides by `scales`. The next layer's columns have been multiplied by them."""

    def __init__(self, activation: nn.Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.activation, self.scales = activation, nn.Parameter(scales)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.activation(input)
        return y / self.scales.to(y.dtype)
