"""The quantization method of every linear layer, until its weight shows what it needs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sprat.vllm import compat
from sprat.vllm.compat import LinearMethodBase, register_weight_loader_v2_supported_method


@register_weight_loader_v2_supported_method
class SpratLinearMethod(LinearMethodBase):  # type: ignore[misc]
    # Set if no weight will come: it makes a random one.
    make_weight: Callable[[], None] | None = None

    def __init__(self, config: Any) -> None:
        self.config = config

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
        **_: Any,
    ) -> None:
        """A placeholder that looks like the float weight, and takes no memory."""
        watch_for_models()
        self.arguments = {
            "input_size_per_partition": input_size_per_partition,
            "output_partition_sizes": output_partition_sizes,
            "input_size": input_size,
            "output_size": output_size,
            "params_dtype": params_dtype,
        }
        shape = sum(output_partition_sizes), input_size_per_partition
        data = torch.empty((), dtype=params_dtype).expand(shape)
        layer.weight = compat.ModelWeightParameter(
            data=data, input_dim=1, output_dim=0, weight_loader=weight_loader
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.make_weight:
            self.make_weight()
            self.make_weight = None
        if not hasattr(layer, "sprat"):
            raise ValueError(f"no weight came for {layer.prefix}; sprat needs a loader of tensors")

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return layer.sprat(x, bias)

    def embedding(self, layer: Any, ids: torch.Tensor) -> Any:
        return layer.sprat.look_up(ids)


@functools.cache
def watch_for_models() -> None:
    from sprat.vllm.loading import prepare

    compat.after_models_are_built(prepare)
