"""What vLLM knows as `--quantization sprat`."""

import copy
import functools
from typing import Any, Self

import torch
from torch import nn

from sprat.checkpoints.schemes.base import FLOATS
from sprat.checkpoints.schemes.manifest import METHOD, is_manifest
from sprat.checkpoints.schemes.methods import scheme_of
from sprat.vllm import compat
from sprat.vllm.compat import QuantizationConfig

if compat.is_too_old():
    raise ImportError(compat.version_fault())

log = compat.init_logger("vllm.sprat")  # vLLM shows only the loggers under its own.
_ADDED_BY_VLLM = ("total_num_heads", "total_num_kv_heads")
_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")
# vLLM passes over these methods' settings where it does not know them.
_NEVER_LEFT_TO_VLLM = (METHOD, "gptq", "awq", "auto-round")


class SpratQuantizationConfig(QuantizationConfig):  # type: ignore[misc]
    """Holds plain data alone, since vLLM pickles it for the workers."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._saved, self.name_mappers = copy.deepcopy(saved), list[Any]()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Another tool's checkpoint is taken only when the user asks."""
        if user_quant != METHOD or is_manifest(hf_quant_cfg):
            return None
        try:
            scheme_of(cls(hf_quant_cfg).settings())
        except ValueError as error:
            own = hf_quant_cfg["quant_method"] not in _NEVER_LEFT_TO_VLLM and (
                compat.own_method_name(hf_quant_cfg, hf_config, but_for=METHOD)
            )
            if not own:
                raise ValueError(f"sprat cannot run this checkpoint: {error}") from None
            log.warning_once("sprat leaves this checkpoint to vLLM's %s: %s", own, str(error))
            return own
        return METHOD

    def settings(self) -> list[dict[str, Any]]:
        """As they were in config.json. vLLM adds keys, and an empty method where there was none."""
        entry = {
            k: v for k, v in (self._saved or {}).items() if v != "" and k not in _ADDED_BY_VLLM
        }
        return [entry] if entry else []

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOATS)

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.name_mappers.append(hf_to_vllm_mapper)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from sprat.vllm.method import SpratLinearMethod

        if isinstance(layer, compat.LinearBase):
            return SpratLinearMethod(self)
        if isinstance(layer, compat.RoutedExperts):
            return self._experts_method(layer, prefix)
        # An embedding or a head is float until a quantized weight arrives for it.
        is_attention = not isinstance(layer, compat.VocabParallelEmbedding)
        return (
            self.own.get_quant_method(layer, prefix)
            if is_attention and self.quantizes_cache
            else None
        )

    def _experts_method(self, layer: nn.Module, prefix: str) -> Any:
        from sprat.vllm.experts_method import SpratExpertsMethod, obstacle

        if not (cause := obstacle(layer)):
            return SpratExpertsMethod(self, layer)
        cause = f"sprat has no kernel for experts with {cause}"
        if self._saved and is_manifest(self._saved) and self._saved.get("format_version", 0) >= 3:
            raise ValueError(f"{cause}, and vLLM cannot read sprat's: {prefix}")
        if not self._saved or is_manifest(self._saved):
            log.warning_once("%s, so they stay in float", cause)
            return None
        try:
            method = self.own.get_quant_method(layer, prefix)
        except Exception as error:  # vLLM refuses in many ways.
            raise ValueError(f"{cause}, nor can vLLM run {prefix}: {error!r}") from error
        log.warning_once("%s, so vLLM's %s runs them", cause, type(method).__name__)
        return method

    @property
    def quantizes_cache(self) -> bool:
        """A quantized KV cache is vLLM's to run."""
        saved = self._saved or {}
        parts = (saved, saved.get("quantization", {}))
        return any(part.get(key) for part in parts for key in _CACHE_KEYS)

    @property
    def kv_cache_scheme(self) -> Any:
        """Its attention asks for this."""
        return getattr(self.own, "kv_cache_scheme", None) if self.quantizes_cache else None

    def get_cache_scale_mapper(self) -> Any:
        return (self.own if self.quantizes_cache else QuantizationConfig).get_cache_scale_mapper()

    @functools.cached_property
    def own(self) -> Any:
        """The config that vLLM would have made without sprat."""
        model = compat.get_current_vllm_config().model_config
        name = self._saved and compat.own_method_name(self._saved, model.hf_config, but_for=METHOD)
        if not name:
            raise ValueError("vLLM has no method of its own for this checkpoint")
        own = compat.get_quantization_config(name).from_config(copy.deepcopy(self._saved))
        own.maybe_update_config(model.model, hf_config=model.hf_config, revision=model.revision)
        own.packed_modules_mapping = self.packed_modules_mapping
        for mapper in self.name_mappers:
            own.apply_vllm_mapper(mapper)
        return own
