"""What one process keeps of a layer of vLLM's, which may merge several of the checkpoint's."""

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from sprat.formats.gating import Gating, alternating_rows
from sprat.formats.spec import INPUT_ORDER
from sprat.formats.weight import QuantizedWeight
from sprat.nn.gated_mlp import has_gated_kernel
from sprat.nn.linear import Linear
from sprat.nn.weight_view import WeightView
from sprat.vllm.compat import tensor_model_parallel_all_gather


class Piece(NamedTuple):
    """A run of a shard's outputs."""

    weight: QuantizedWeight | torch.Tensor
    activation: str | None = None
    picks: torch.Tensor | None = None  # Its inputs, among those of all processes.


def cut(piece: Piece, rows: torch.Tensor, inputs: slice, device: torch.device) -> Piece:
    whole, start, length = piece.weight, inputs.start, inputs.stop - inputs.start
    if isinstance(whole, torch.Tensor):
        return Piece(whole[rows.to(whole.device), inputs].to(device))
    weight = whole.select_outputs(rows.to(whole.device)).to(device)
    if length == weight.shape[1]:
        return piece._replace(weight=weight)
    if piece.activation:
        raise ValueError(f"its inputs cannot be split, since it applies {piece.activation}")
    # With an input order, a run of whole groups has inputs from every process.
    tensors = dict(weight.tensors)
    order = tensors.pop(INPUT_ORDER, None)
    run = replace(weight, tensors=tensors).narrow(1, start, length)
    return Piece(run, picks=None if order is None else order[inputs].clone())


class Shard(nn.Module):
    """One kernel call, unless the pieces differ in format or in the order of their inputs."""

    picks: torch.Tensor | None

    def __init__(self, pieces: list[Piece], dtype: torch.dtype) -> None:
        super().__init__()
        self.layers, self.widths = nn.ModuleList(), list[int]()
        for weight, activation, _ in _joined(pieces):
            self.widths.append(weight.shape[0])
            if isinstance(weight, torch.Tensor):
                self.layers.append(nn.ParameterList([nn.Parameter(weight.to(dtype), False)]))
            else:
                self.layers.append(Linear(weight, None, dtype, activation))
        self.register_buffer("picks", pieces[0].picks, persistent=False)
        first = pieces[0].weight
        self._like = (sum(self.widths), first.shape[1]), dtype, first.device
        self._gating: tuple[int, tuple[float, ...]] | None = None

    def take_gate(self) -> bool:
        """From now on it gives `silu(gate) * up`, if its one kernel can."""
        layer = self.layers[0]
        is_whole = len(self.layers) == 1
        if (
            is_whole
            and isinstance(layer, Linear)
            and not layer._activation
            and has_gated_kernel(layer)
        ):
            rows = alternating_rows(layer.out_features).to(layer._packed.device)
            layer._overwrite(layer.quantized_weight().select_outputs(rows))
            self._gating = Gating("silu").numbers()
        return self._gating is not None

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.picks is not None:
            x = tensor_model_parallel_all_gather(x.contiguous()).index_select(-1, self.picks)
        if self._gating:
            layer: Any = self.layers[0]
            return layer._multiply(x, None, self._gating[0], gate=self._gating[1])  # type: ignore[no-any-return]
        if len(self.widths) == 1:
            return _multiply(self.layers[0], x, bias)
        biases = [None] * len(self.widths) if bias is None else bias.split(self.widths)
        return torch.cat([*map(_multiply, self.layers, [x] * len(biases), biases)], -1)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """For an embedding, which is in one piece."""
        layer: Any = self.layers[0]
        return layer._look_up(ids)  # type: ignore[no-any-return]

    def weight_view(self) -> torch.Tensor:
        """For code that reads `layer.weight`, mostly for its device."""
        return WeightView(self._dequantize, *self._like)

    def _dequantize(self) -> torch.Tensor:
        if self.picks is not None:
            raise RuntimeError("sprat: this process holds no run of the weight's inputs")
        parts = [
            m.dequantize() if isinstance(m, Linear) else next(m.parameters()) for m in self.layers
        ]
        return torch.cat([parts[0][::2], parts[0][1::2]] if self._gating else parts)


def _multiply(layer: nn.Module, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if isinstance(layer, Linear):
        return layer._multiply(x, bias, layer._activation_number)
    return F.linear(x, layer[0], bias)  # type: ignore[index]


def _joined(pieces: list[Piece]) -> list[Piece]:
    joined = pieces[:1]
    for piece in pieces[1:]:
        if piece.activation == joined[-1].activation:
            with contextlib.suppress(ValueError):  # They differ, or one is float.
                both = QuantizedWeight.cat([joined[-1].weight, piece.weight])  # type: ignore[list-item]
                joined[-1] = piece._replace(weight=both)
                continue
        joined.append(piece)
    return joined
