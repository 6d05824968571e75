"""The two ways in which `from_pretrained` comes by quantized layers.

It sets a model's tensors one by one, and then overwrites buffers such as a packed weight. So a
`sprat.Linear` takes its place only when all that is over.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sprat.checkpoints.manifest import ManifestReader
from sprat.checkpoints.names import adopt_names, linear_layers
from sprat.checkpoints.tensors import FLOATS, Tensors
from sprat.formats.stored import StoredWeight, WeightSpec, check_input_order
from sprat.formats.weights import quantize_weight
from sprat.integrations.config import SpratConfig
from sprat.nn import swap
from sprat.nn.float_layers import check_pruning, checked_weight
from sprat.nn.linear import Linear


class Reloading:
    """Of a sprat checkpoint. Each layer's tensors are received by a bare module."""

    def __init__(self, model: Any, manifest: dict[str, Any], files: list[str]) -> None:
        self._reader, self._dtype = ManifestReader(manifest), model.dtype
        tensors = Tensors(map(Path, files))
        adopt_names(model, tensors)
        layers = linear_layers(model, tensors)
        self._layers = [layer for layer in layers if layer.saved_name in self._reader.layers]
        for layer in self._layers:
            receiver = nn.Module()
            for name, (shape, dtype) in self._reader.parts(layer).items():
                tensors.check(f"{layer.name}.{name}", [dtype], shape)
                receiver.register_buffer(name, torch.empty(shape, dtype=dtype, device="meta"))
            receiver.register_parameter("bias", None)
            if model.get_submodule(layer.name).bias is not None or layer.has("bias"):
                tensors.check(f"{layer.name}.bias", FLOATS, [layer.out_features])
                bias = torch.empty(layer.out_features, dtype=self._dtype, device="meta")
                receiver.bias = nn.Parameter(bias)
            model.set_submodule(layer.name, receiver)
        # With a quantizer, transformers takes a tensor of any shape.
        for name, parameter in model.named_parameters():
            if name in tensors.entries:
                tensors.check(name, FLOATS, parameter.shape)

    def layers(self, model: Any) -> Iterator[tuple[list[str], Linear]]:
        for layer in self._layers:
            receiver = model.get_submodule(layer.name)
            stored, order, activation, _ = self._reader.assemble(layer, receiver.get_buffer)
            try:
                stored.validate()
                order = None if order is None else check_input_order(order, stored.spec)
            except ValueError as error:
                raise ValueError(f"layer {layer.name}: {error}") from None
            bias = None if receiver.bias is None else receiver.bias.detach().clone()
            yield [layer.name], Linear(stored, bias, self._dtype, activation, order)


class Quantizing:
    """Of a float checkpoint. Each weight is quantized as it arrives, and then let go."""

    def __init__(self, model: Any, config: SpratConfig) -> None:
        self._config = config
        self._names = swap.layers_to_replace(model, config.skip)
        self._specs = {name: self._spec(name, model.get_submodule(name)) for name in self._names}
        ties = model.all_tied_weights_keys
        self._tied = {name for name in self._names if f"{name}.weight" in {*ties, *ties.values()}}
        self._done: dict[str, StoredWeight] = {}
        self._error: Exception | None = None
        swap.warn_of_float_experts(model)

    def takes(self, tensor_name: str) -> bool:
        name = tensor_name.removesuffix(".weight")
        return name in self._names and name not in self._tied

    def bytes_a_weight(self, tensor_name: str) -> float:
        spec = self._specs[tensor_name.removesuffix(".weight")]
        return spec.size_in_bytes / (spec.out_features * spec.in_features)

    def convert(self, tensors: dict[str, Any], model: Any, **_: Any) -> dict[str, torch.Tensor]:
        """As one of transformers' conversion operations. The layer is left an empty weight."""
        results = {}
        for tensor_name, value in tensors.items():
            weight = value[0] if isinstance(value, list) else value
            results[tensor_name] = weight
            if self.takes(tensor_name):
                results[tensor_name] = weight.new_empty(0, 0)
                try:
                    self._quantize(model, tensor_name.removesuffix(".weight"), weight)
                except ValueError as error:  # transformers would raise its own, without the cause.
                    self._error = self._error or error
        return results

    def layers(self, model: Any) -> Iterator[tuple[list[str], Linear]]:
        """A layer that the checkpoint lacked, such as a new head, stays in float to be trained."""
        if self._error:
            raise self._error
        for name in self._tied:
            self._quantize(model, name, model.get_submodule(name).weight)
        for name in list(self._done):
            yield (
                self._names[name],
                Linear._holding(self._done.pop(name), model.get_submodule(name)),
            )

    def _spec(self, name: str, layer: nn.Module) -> WeightSpec:
        with swap.naming(name):
            return checked_weight(layer, self._config.format, self._config._options())[1]

    def _quantize(self, model: Any, name: str, saved: torch.Tensor) -> None:
        layer = model.get_submodule(name)
        before = layer.weight
        with swap.naming(name):
            if saved.shape != before.shape:
                raise ValueError(f"its weight is {list(saved.shape)}, not {list(before.shape)}")
            layer.weight = nn.Parameter(saved, requires_grad=False)
            try:
                weight, spec = checked_weight(layer, self._config.format, self._config._options())
            finally:
                layer.weight = before
            check_pruning(weight, spec.scheme, self._config.prune)
        self._done[name] = quantize_weight(weight, spec)
