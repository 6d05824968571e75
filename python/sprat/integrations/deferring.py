"""Has `from_pretrained` leave some of a float checkpoint unread."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.core_model_loading import rename_source_key

from sprat.checkpoints.opening import Checkpoint
from sprat.integrations.reading import Reading

# From the model, and its name for each of the checkpoint's keys. The keys that it returns are not
# read, and the model's tensors that each maps to get placeholders.
Choice = Callable[[Any, dict[str, str]], dict[str, list[str]]]


def placeholder(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """NaN, so that any use of it shows."""
    value = torch.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=device).expand(like.shape)


class Deferring(Reading):
    def __init__(
        self, choose: Choice, device: torch.device, model: Any, checkpoint: Checkpoint
    ) -> None:
        super().__init__(model, checkpoint)
        self._choose, self._device = choose, device
        self._groups: dict[str, list[str]] = {}

    def plan(self, conversions: list[Any]) -> list[Any]:
        conversions = super().plan(conversions)
        targets = {key: self._rename(key)[0] for key in self._checkpoint.tensors}
        for key, names in self._choose(self._model, targets).items():
            self._groups[names[0]] = names
            self._first_weights[rename_source_key(key, self._renamings, [])[0]] = names[0]
        return conversions

    def convert(self, first: str, **_: Any) -> dict[str, torch.Tensor]:
        return {name: placeholder(self._known[name], self._device) for name in self._groups[first]}
