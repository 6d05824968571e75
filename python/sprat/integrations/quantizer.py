"""sprat as a quantizer of transformers, through which every model is loaded."""

import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from transformers.quantizers.base import HfQuantizer

from sprat.checkpoints import opening
from sprat.checkpoints.folders import CONFIG_FILE, read_json
from sprat.checkpoints.schemes.manifest import CONFIG_KEY
from sprat.integrations import completeness
from sprat.integrations.config import SpratConfig
from sprat.integrations.quantizing import Quantizing
from sprat.integrations.reading import Reading
from sprat.integrations.save import describe
from sprat.nn import choice, swap
from sprat.runtime.memory import release_temporaries


class Opened(NamedTuple):
    """What `sprat.load` has opened for this call of `from_pretrained`."""

    checkpoint: Any = None
    device: Any = None
    reading: Callable[[Any, Any], Reading] = Reading


_NOTHING = Opened()
opened = ContextVar("opened", default=_NOTHING)


class SpratQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True
    settings: Any = ()  # The checkpoint's own, if the user gave a SpratConfig.
    _loading: Any = None
    _folder: Path | None = None  # That transformers is reading.

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = [*map(str, set(device_map.values()))] if isinstance(device_map, dict) else []
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(f"sprat's layers cannot be offloaded, and the device map has {places}")

    def update_device_map(self, device_map: Any) -> Any:
        """As an argument, a device would need accelerate."""
        return {"": opened.get().device} if opened.get().checkpoint else device_map

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        self.pre_quantized = False  # So that transformers reads only when asked, and always casts.
        request, checkpoint = self.quantization_config, opened.get().checkpoint
        is_whole = checkpoint or type(model).__name__ in (model.config.architectures or ())
        checkpoint = checkpoint or self._open([*map(Path, given.get("checkpoint_files") or [])])
        if checkpoint and is_whole:
            completeness.check_sizes(model, checkpoint)
        if checkpoint and not request._manifest and vars(request) != vars(SpratConfig()):
            warnings.warn("sprat: the checkpoint is quantized, and keeps its formats", stacklevel=1)
        self._loading = (
            opened.get().reading(model, checkpoint)
            if checkpoint
            else Quantizing(model, request._recipe())
        )
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        # The one point at which transformers shows what it has and has not found.
        check = functools.partial(self._check, model, shapes, bool(is_whole))
        model._adjust_missing_and_unexpected_keys = check

    def _open(self, files: list[Path]) -> opening.Checkpoint | None:
        manifest = self.quantization_config._manifest
        settings = [*self.settings, *filter(None, [manifest])]
        if files and (settings := settings + opening.settings_beside(files[0].parent)):
            self._folder, self._identity = files[0].parent, opening.identity_of(files[0].parent)
            now = read_json(self._folder / CONFIG_FILE) if manifest and self._identity else {}
            if now.get(CONFIG_KEY, manifest) != manifest:
                self._identity = None  # A save has come since transformers read the config.
                self._check_unchanged()
        return opening.Checkpoint(settings, *opening.open_tensors(files)) if settings else None

    def _check_unchanged(self) -> None:
        if self._folder and opening.identity_of(self._folder) != self._identity:
            raise ValueError(f"{self._folder} changed while it was being read; load it again")

    def update_weight_conversions(self, conversions: list[Any], *_: Any, **__: Any) -> Any:
        loading = self._loading
        return loading.plan(conversions) if isinstance(loading, Reading) else conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return isinstance(self._loading, Quantizing) and param_name in self._loading.bytes_a_weight

    def get_quantize_ops(self) -> Any:
        return self._loading

    def param_element_size(self, model: Any, param_name: str, param: Any) -> Any:
        return getattr(self._loading, "bytes_a_weight", {}).get(param_name, param.element_size())

    def _check(self, model: Any, shapes: dict[str, Any], is_whole: bool, found: Any) -> None:
        del model._adjust_missing_and_unexpected_keys
        self._check_unchanged()
        completeness.check_shapes(model, shapes, found)
        self._loading.settle(found.missing_keys)
        model._adjust_missing_and_unexpected_keys(found)
        completeness.check_missing(model, found.missing_keys, may_lack_head=not is_whole)
        if is_whole and isinstance(self._loading, Reading):
            completeness.check_unexpected(model, found.unexpected_keys)
            found.unexpected_keys.clear()

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model, "_tp_size", None):
            raise ValueError("transformers cannot split sprat's layers; use sprat.shard")
        loading, self._loading, model._weight_conversions = self._loading, None, []
        # One at a time, so that the portable and the packed weights are never both held whole.
        for names in choice.names_of_modules(model).values():
            if found := [loading.done.pop(name) for name in names if name in loading.done]:
                weights = sum(p.numel() for p in model.get_submodule(names[0]).parameters())
                swap.replace(model, names, *found.pop())
                release_temporaries(weights)
        loading.finish()
        # Mamba rounds otherwise under this flag of transformers. Only flash attention needs it.
        for part in filter(choice.is_transformers_model, model.modules()):
            if "flash" not in str(part.config._attn_implementation):
                vars(part.config).pop("_is_quantized", None)
        # A new config, since the caller may use theirs for another model.
        self.quantization_config: Any = SpratConfig.from_dict(describe(model))
        self.pre_quantized, model.config.quantization_config = True, self.quantization_config

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True
