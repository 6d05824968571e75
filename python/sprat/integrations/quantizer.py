"""sprat as a quantizer of transformers. Importing this module registers it."""

from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from sprat.checkpoints.manifest import METHOD, describe, record
from sprat.integrations.config import SpratConfig
from sprat.integrations.loading import Quantizing, Reloading
from sprat.nn import swap


class SpratQuantizer(HfQuantizer):  # type: ignore[misc]
    quantization_config: Any
    _loading: Quantizing | Reloading | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = [*map(str, set(device_map.values()))] if isinstance(device_map, dict) else []
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "sprat's layers cannot be offloaded, but the device map puts a part of the model "
                f"on {'disk' if 'disk' in places else 'the CPU'}; use GPUs alone or the CPU alone"
            )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        config = self.quantization_config
        if self.pre_quantized:
            self._loading = Reloading(model, config.to_dict(), checkpoint_files or [])
        else:
            self._loading = Quantizing(model, config)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return isinstance(self._loading, Quantizing) and self._loading.takes(param_name)

    def get_quantize_ops(self) -> Any:
        return self._loading

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if isinstance(self._loading, Quantizing) and self._loading.takes(param_name):
            return self._loading.bytes_a_weight(param_name)
        return param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        loading, self._loading = self._loading, None
        assert loading is not None
        for names, layer in loading.layers(model):
            # Under a device map, this brings a layer's input to its device.
            if hook := getattr(model.get_submodule(names[0]), "_hf_hook", None):
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(layer, hook)
            swap.replace(model, names, layer.eval())
        self._describe(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        self._describe(model)
        return None, {}

    def _describe(self, model: Any) -> None:
        record(model)
        # A new config, since the caller may use theirs for another model.
        self.quantization_config = SpratConfig.from_dict(describe(model))
        model.config.quantization_config = self.quantization_config

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


register_quantization_config(METHOD)(SpratConfig)
register_quantizer(METHOD)(SpratQuantizer)
