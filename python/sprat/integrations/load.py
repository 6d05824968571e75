"""`sprat.load`: `from_pretrained`, held to exactly what a checkpoint has."""

import contextlib
import copy
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from sprat.checkpoints.folders import CONFIG_FILE, local_folder
from sprat.checkpoints.opening import Checkpoint, open_checkpoint
from sprat.checkpoints.schemes.base import FLOATS
from sprat.checkpoints.schemes.manifest import CONFIG_KEY, is_manifest
from sprat.integrations.completeness import check_counts

_NEEDED, _NEEDLESS = ["*.json", "*.safetensors"], ["*/*", "consolidated*"]


def load(
    folder: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Any:
    """Opens a folder or a Hub name as a transformers model, in eval mode and its saved dtype.

    It reads sprat's checkpoints and other tools', without building the float model. One that is
    damaged, or that sprat cannot run, raises ValueError.
    """
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype must be torch.float16, bfloat16 or float32, not {dtype!r}")
    device = torch.empty(0, device=device).device
    path = local_folder(folder, revision, allow_patterns=_NEEDED, ignore_patterns=_NEEDLESS)
    with naming(folder):
        if not (checkpoint := open_checkpoint(path)).settings:
            raise ValueError(f"{CONFIG_FILE} has no {CONFIG_KEY}, so this is not a quantized model")
        model = model_of(checkpoint, device, dtype)
    model.name_or_path = model.config.name_or_path = os.fspath(folder)
    return model


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    try:
        yield
    except (ImportError, MemoryError, PermissionError, Warning, torch.OutOfMemoryError):
        raise
    except (FileNotFoundError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else FileNotFoundError
        raise kind(f"cannot load {source}: {error}") from None
    except Exception as error:  # Bad values fail in transformers in many ways.
        raise ValueError(f"cannot load {source}: transformers raised {error!r}") from error


def model_of(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype | None,
    defer: Any = None,
    keys: Iterable[str] | None = None,
) -> Any:
    """Quantized or not. As after `quantize`, nothing marks it as transformers' to restrict.

    `defer` is a Choice of deferring.py. With it, only these `keys` need be looked at.
    """
    from transformers import GenerationConfig

    from sprat.integrations.config import SpratConfig
    from sprat.integrations.deferring import Deferring
    from sprat.integrations.quantizer import Opened, opened
    from sprat.integrations.reading import Reading

    kind, options = _class_of(checkpoint), dict[str, Any](quantization_config=SpratConfig())
    check_counts(checkpoint.config, checkpoint)
    config = options["config"] = kind.config_class.from_dict(copy.deepcopy(checkpoint.config))
    if checkpoint.generation:
        options["generation_config"] = GenerationConfig.from_dict(checkpoint.generation)
    elif kind.can_generate():
        options["generation_config"] = GenerationConfig.from_model_config(dict(checkpoint.config))
    saved = [tensor.get_dtype() for tensor in checkpoint.tensors.values()]
    counts = dict(zip(FLOATS, map(saved.count, ("F32", "F16", "BF16")), strict=True))
    options["dtype"] = dtype or config.dtype or max(counts, key=counts.__getitem__)
    reading = functools.partial(Deferring, defer, device) if defer else Reading
    tensors = {key: checkpoint.tensors[key] for key in keys or checkpoint.tensors}
    token = opened.set(Opened(checkpoint, device, reading))
    try:
        model = kind.from_pretrained(None, state_dict=tensors, **options)
    except KeyError as error:  # Such as from its table of activations.
        if unknown := [key for key, value in checkpoint.config.items() if (value,) == error.args]:
            raise ValueError(f"transformers knows no {unknown[0]} named {error}") from None
        raise
    finally:
        opened.reset(token)
    model.hf_quantizer.remove_quantization_config(model)
    return model


def _class_of(checkpoint: Checkpoint) -> Any:
    """transformers' own, or a subclass that the program has defined, or the base that it names."""
    import transformers

    if not isinstance(names := checkpoint.config.get("architectures"), list) or not names:
        raise ValueError(f"{CONFIG_FILE} lists no architectures")
    bases = [entry.get("base_architecture") for entry in filter(is_manifest, checkpoint.settings)]
    defined = [transformers.PreTrainedModel]
    for kind in defined:
        defined += kind.__subclasses__()
    # Early checkpoints spell some otherwise, such as LLaMAForCausalLM.
    theirs = {name.lower(): name for name in dir(transformers)}
    for name in map(str, names + bases):
        kind = getattr(transformers, name, None) or {k.__name__: k for k in defined}.get(name)
        kind = kind or getattr(transformers, theirs.get(name.lower(), ""), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    raise ValueError(f"transformers has no architecture {names[0]!r}; import it if it is your own")
