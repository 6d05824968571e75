"""Opens the float model that a command was given."""

from pathlib import Path
from typing import Any

import torch

from sprat.checkpoints.folders import hub_answers, is_hub_name, local_folder


def open_float_model(source: str, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """The model, as the class that saved it, and its tokenizer if it has one."""
    import transformers

    path = source if is_hub_name(source) else str(local_folder(source))
    print(f"Loading {source}...", flush=True)
    try:
        cached = {"local_files_only": not Path(path).is_dir() and not hub_answers(path)}
        config = transformers.AutoConfig.from_pretrained(path, **cached)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantized already; sprat.load opens such a model")
        architecture = (config.architectures or ["AutoModelForCausalLM"])[0]
        kind = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
        model = kind.from_pretrained(path, dtype=dtype or "auto", use_safetensors=True, **cached)
    except (OSError, ValueError) as error:
        failure = OSError if isinstance(error, OSError) else ValueError
        raise failure(f"cannot load {source}: {str(error).splitlines()[0]}") from None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, **cached)
    except (OSError, TypeError, ValueError):
        return model, None
    # With no files to read, transformers makes one that knows its special tokens alone.
    return model, tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None
