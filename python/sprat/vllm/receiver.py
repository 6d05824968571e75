"""Takes the place of one layer's weight loader, and gives the layer what arrives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sprat.formats.scheme import UnsupportedError
from sprat.runtime.backends import REFERENCE
from sprat.runtime.selection import best_backend, refusals_on_device
from sprat.vllm import compat, fallback
from sprat.vllm.config import log
from sprat.vllm.method import SpratLinearMethod
from sprat.vllm.shard import Piece, Shard, cut
from sprat.vllm.sources import Markers, Source

# From a source, the receiver that it came to, and the id of its place in a merged layer.
Decoder = Callable[[Source, "Receiver", Any], Piece]
_DEQUANTIZED = "sprat dequantizes some weights, for want of a kernel"


class Receiver:
    """A layer that vLLM built in float, such as an embedding, loads float weights itself."""

    def __init__(self, name: str, layer: Any, markers: Markers, decode: Decoder) -> None:
        self.name, self.layer, self._markers, self._decode = name, layer, markers, decode
        self.weight, self._load = layer.weight, layer.weight.weight_loader
        self.has_placeholder = isinstance(layer.quant_method, SpratLinearMethod)
        self.is_head = isinstance(layer, compat.ParallelLMHead)
        self.is_table = isinstance(layer, compat.VocabParallelEmbedding) and not self.is_head
        self.table: Shard | None = None  # Installed last, when it is known what is tied to it.
        self.inputs = int(getattr(layer, "input_size", self.weight.shape[1]))
        self.is_done = False
        self._pieces: dict[int, Piece] = {}  # By their first outputs.
        self._arrivals: list[fallback.Arrival] = []
        self._unsupported = ""
        self.weight.weight_loader = self

    def __call__(self, param: Any, loaded: torch.Tensor, *shard_id: Any, **by_keyword: Any) -> None:
        shard_id += tuple(by_keyword.values())
        if loaded.is_floating_point() and not self.has_placeholder:
            self.is_done = True
            return self._load(param, loaded, *shard_id)  # type: ignore[no-any-return]
        is_float = loaded.is_floating_point() and loaded.shape[1:] == (self.inputs,)
        if not (is_float or (loaded.dtype == torch.int64 and self._markers.is_intact(loaded))):
            found = f"{loaded.dtype} {list(loaded.shape)}"
            raise ValueError(f"{self.name} has {self.inputs} inputs, and was given {found}")
        marker = self._markers.new(Source("", {"weight": loaded})) if is_float else loaded
        with compat.set_default_torch_dtype(torch.float32):
            self._receive(marker, shard_id)

    def twin(self, data: torch.Tensor | None = None) -> Any:
        """A new parameter that loads as the layer's weight does. By default it has its values."""
        copy: Any = torch.Tensor._make_subclass(
            type(self.weight), self.weight if data is None else data
        )
        vars(copy).update(vars(self.weight))
        copy.weight_loader = self._load
        return copy

    def finish(self, may_be_partial: bool) -> None:
        """Once the checkpoint has no more."""
        self.weight.weight_loader = self._load
        if self._unsupported:
            self._fall_back()
        elif not self.is_done:
            if self._missing_outputs() > compat.padding_outputs(self.layer) and not may_be_partial:
                part = "a part of " * bool(self._pieces)
                raise ValueError(f"the checkpoint lacks {part}tensor {self.name}.weight")
            if self.has_placeholder:
                self._install()
        self._arrivals = []

    def _receive(self, marker: torch.Tensor, shard_id: tuple[Any, ...]) -> None:
        (outputs, inputs), columns = self.weight.shape, self._markers.columns
        numbers = torch.zeros(outputs, columns * inputs // self.inputs, dtype=torch.int64)
        self._load(self.twin(numbers), marker, *shard_id)
        start = int(numbers[:, 0].max()) % columns * self.inputs // columns
        for first, source, rows in self._markers.runs(numbers[:, 0]):
            if isinstance(self.layer, compat.VocabParallelEmbedding):
                # Rows past the vocabulary are never used, so any will do.
                rows = nn.functional.pad(rows, (0, outputs - len(rows)))
            if source.has_bias and getattr(self.layer, "bias", None) is None:
                raise ValueError(f"{source.name} has a bias, which vLLM's model has no place for")
            self._arrivals.append((source, marker, shard_id))
            try:
                self._pieces[first] = self._piece(
                    source, shard_id, rows, slice(start, start + inputs)
                )
            except UnsupportedError as error:
                self._unsupported = str(error).removeprefix(f"layer {source.name}: ")
            except ValueError as error:
                raise ValueError(f"cannot load {self.name}: {error}") from None
        if self._unsupported:
            self._pieces.clear()
        elif self._missing_outputs() == 0:
            self._install()

    def _piece(self, source: Source, shard_id: Any, rows: torch.Tensor, inputs: slice) -> Piece:
        device, dtype = self.weight.device, self.weight.dtype
        whole = self._decode(source, self, shard_id[0] if shard_id else None)
        if isinstance(whole.weight, torch.Tensor):
            return cut(whole, rows, inputs, device)
        if not (self.has_placeholder or self.is_head or self.is_table):
            log.warning_once(_DEQUANTIZED)
            return cut(Piece(whole.weight.dequantize(dtype)), rows, inputs, device)
        try:
            piece: Any = cut(whole, rows, inputs, device)
            if best_backend(piece.weight.spec, device, dtype) == REFERENCE:
                if self.is_table:
                    log.warning_once(_DEQUANTIZED)
                    return Piece(piece.weight.dequantize(dtype))
                raise UnsupportedError(refusals_on_device(piece.weight.spec, device, dtype))
            return piece  # type: ignore[no-any-return]
        except UnsupportedError as error:
            if source.name:
                raise
            log.warning_once("sprat leaves some layers in float: %s", str(error))
            return cut(Piece(source.parts["weight"]), rows, inputs, device)

    def _missing_outputs(self) -> int:
        return int(self.weight.shape[0] - sum(p.weight.shape[0] for p in self._pieces.values()))

    def _fall_back(self) -> None:
        try:
            fallback.give_to_vllm(self.layer, self._arrivals, self._unsupported)
        except Exception as error:  # vLLM refuses in many ways.
            causes = f"{self._unsupported}; nor can vLLM ({error!r})"
            raise ValueError(f"sprat cannot run {self.name}: {causes}") from error

    def _install(self) -> None:
        layer, pieces, filled = self.layer, list[Piece](), 0
        for first in [*sorted(self._pieces), len(self.weight)]:
            if first > filled:
                pieces.append(Piece(self.weight.new_zeros(first - filled, self.weight.shape[1])))
            if first in self._pieces:
                pieces.append(self._pieces.pop(first))
                filled = first + pieces[-1].weight.shape[0]
        for source, _, _ in self._arrivals:
            if not source.name:  # The markers outlive it.
                source.parts.clear()
        self.is_done, self._arrivals = True, []
        floats = [piece.weight for piece in pieces if isinstance(piece.weight, torch.Tensor)]
        if len(floats) == len(pieces):
            self.weight.data = torch.cat(floats).to(self.weight.dtype)
            if self.has_placeholder:
                layer.quant_method = compat.UnquantizedLinearMethod()
        elif self.is_table:
            self.table = Shard(pieces, self.weight.dtype)
        else:
            install(layer, Shard(pieces, self.weight.dtype))


def install(layer: Any, shard: Shard) -> None:
    if not isinstance(layer.quant_method, SpratLinearMethod):
        layer.quant_method = SpratLinearMethod(None)
    layer._parameters.pop("weight", None)
    compat.look_up_by_method(layer)
    layer.sprat, layer.weight = shard, shard.weight_view()
