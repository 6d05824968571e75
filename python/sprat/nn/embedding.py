"""The quantized embedding."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch import nn

from sprat.formats.weight import QuantizedWeight
from sprat.nn.float_layers import is_replaceable_embedding
from sprat.nn.matrix import MatrixLayer


class Embedding(MatrixLayer):
    """Rows of a quantized, frozen weight, which is held as `sprat.Linear` holds its own."""

    _is_scaled = False  # By `embed_scale`, as in Gemma and BART.

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype = torch.bfloat16) -> None:
        """The weight is [num_embeddings, embedding_dim], and the output is of `dtype`."""
        super().__init__(weight, None, dtype)
        self.num_embeddings, self.embedding_dim = weight.shape

    @classmethod
    def from_embedding(cls, embedding: nn.Embedding, format: str = "w4a16", **options: Any) -> Self:
        """Quantizes an `nn.Embedding`, which is left as it is. The options are the format's."""
        if type(embedding) is not nn.Embedding or not is_replaceable_embedding(embedding):
            raise TypeError(f"expected a plain nn.Embedding with no max_norm, got {embedding}")
        weight = QuantizedWeight.from_float(embedding.weight, format, **options)
        return cls(weight, embedding.weight.dtype).train(embedding.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self._bad_writes:
            self._refuse_call()
        rows = self._look_up(input)
        if not self._is_scaled:
            return rows
        scale: Any = self.embed_scale
        return rows * (scale.to(rows.dtype) if isinstance(scale, torch.Tensor) else scale)

    def extra_repr(self) -> str:
        options = (f"{name}={value}" for name, value in self._options().items())
        return ", ".join([str(self.num_embeddings), str(self.embedding_dim), *options])
