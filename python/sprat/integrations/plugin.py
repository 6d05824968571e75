"""Plugs sprat into transformers, on import. Models without sprat's layers behave as before."""

import copy
import functools
import math
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import modeling_utils
from transformers.quantizers.auto import register_quantization_config, register_quantizer

from sprat.checkpoints.opening import take_settings
from sprat.checkpoints.publishing import publishing
from sprat.checkpoints.schemes.manifest import METHOD
from sprat.integrations import dequantizing
from sprat.integrations.config import SpratConfig
from sprat.integrations.quantizer import SpratQuantizer
from sprat.integrations.save import earlier_save, write
from sprat.nn import shards
from sprat.nn.packed import PackedLayer

_Model, _get_hf_quantizer = modeling_utils.PreTrainedModel, modeling_utils.get_hf_quantizer
_save_pretrained, _num_parameters = _Model.save_pretrained, _Model.num_parameters
_dequantize = _Model.dequantize


def get_hf_quantizer(config: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers would follow the checkpoint's method, and refuse the user's SpratConfig."""
    if not isinstance(request, SpratConfig):
        return _get_hf_quantizer(config, request, *args, **kwargs)
    settings = take_settings(vars(config), vars(config.get_text_config(decoder=True)))
    quantizer, *rest = _get_hf_quantizer(config, request, *args, **kwargs)
    quantizer.settings = settings
    return quantizer, *rest


@functools.wraps(_save_pretrained)
def save_pretrained(
    self: Any, save_directory: Any, is_main_process: bool = True, *args: Any, **how: Any
) -> Any:
    shards.refuse_saving(self)
    has_adapter = getattr(self, "_hf_peft_config_loaded", False)  # Then only that is saved.
    if has_adapter or not _has_our_layers(self):
        if isinstance(getattr(self.config, "quantization_config", None), SpratConfig):
            self = copy.copy(self)  # A float model may have a quantized one's config.
            self.config = copy.copy(self.config)
            del self.config.quantization_config
        return _save_pretrained(self, save_directory, is_main_process, *args, **how)
    if is_main_process and not (dist.is_initialized() and dist.get_rank()):
        folder = Path(save_directory)
        outdated = (lambda _: []) if how.get("variant") else earlier_save
        with publishing(folder, outdated) as staging:
            how.setdefault("repo_id", folder.name)
            write(self, staging, *args, **how)


@functools.wraps(_num_parameters)
def num_parameters(self: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> Any:
    layers = (module for module in self.modules() if isinstance(module, PackedLayer))
    shapes = {id(layer._sharers): layer._shape for layer in layers}
    frozen = sum(map(math.prod, shapes.values()))
    return _num_parameters(self, only_trainable, *args, **kwargs) + frozen * (not only_trainable)


@functools.wraps(_dequantize)
def dequantize(self: Any, dtype: Any = None) -> Any:
    if not _has_our_layers(self):
        return _dequantize(self, dtype)
    dequantizing.dequantize(self, dtype)
    if quantizer := getattr(self, "hf_quantizer", None):
        quantizer.remove_quantization_config(self)
    return self


def _has_our_layers(model: Any) -> bool:
    return any(isinstance(module, PackedLayer) for module in model.modules())


class _HasOurLayers:
    """An attribute that a model can still be given."""

    def __get__(self, model: Any, kind: Any = None) -> bool:
        return model is not None and _has_our_layers(model)


register_quantization_config(METHOD)(SpratConfig)
register_quantizer(METHOD)(SpratQuantizer)
# transformers has no hooks for these. A layer can be swapped in without its model's knowing.
modeling_utils.get_hf_quantizer = get_hf_quantizer
_Model.save_pretrained, _Model.num_parameters = save_pretrained, num_parameters
_Model.dequantize = dequantize
# PEFT's prepare_model_for_kbit_training knows no method by another attribute. Without it, that
# would cast the model to float32, which no GPU kernel takes, and turn on no checkpointing.
_Model.hqq_quantized = _HasOurLayers()
