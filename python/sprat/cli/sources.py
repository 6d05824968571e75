"""Opens the float model that a command was given."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sprat.checkpoints.folders import local_folder
from sprat.checkpoints.opening import Checkpoint, open_checkpoint
from sprat.cli.other_files import OTHER_RUNTIMES, TOKENIZER_FILES
from sprat.integrations.load import model_of, naming
from sprat.nn.patterns import matches


def source_folder(source: str) -> Path:
    return local_folder(source, None, ignore_patterns=OTHER_RUNTIMES)


def open_float_model(folder: Path, dtype: torch.dtype | None) -> Any:
    """As the class that saved it."""
    checkpoint = open_float_checkpoint(folder)
    with naming(folder):
        return model_of(checkpoint, torch.device("cpu"), dtype)


def open_float_checkpoint(folder: Path, drop: Sequence[str] = ()) -> Checkpoint:
    """`drop` has patterns of tensors to leave out."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    print(f"Loading {folder}...", flush=True)
    with naming(folder):
        checkpoint = open_checkpoint(folder)
        if checkpoint.settings:
            raise ValueError("it is quantized already; sprat.load opens such a model")
        for pattern in drop:
            if not (keys := [key for key in checkpoint.tensors if matches([key], pattern)]):
                raise ValueError(f"--drop names {pattern!r}, which is not among its tensors")
            for key in keys:
                del checkpoint.tensors[key]
        config = checkpoint.config
        if causal := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(config.get("model_type"))):
            config["architectures"] = [*(config.get("architectures") or []), causal]
        return checkpoint


def open_tokenizer(folder: Path, config: Any) -> Any:
    """None if the folder has no files of one."""
    import transformers

    if not any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        return None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
    except Exception as error:  # Its parsers raise plain Exceptions too.
        raise ValueError(f"the tokenizer in {folder} cannot be loaded: {error!r}") from None
    # With no vocabulary to read, transformers makes one that knows its special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"the tokenizer in {folder} cannot be loaded: it has no vocabulary")
    return tokenizer
