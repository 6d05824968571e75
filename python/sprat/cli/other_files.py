"""The files that a model has beside its config and weights, and which of them go with it."""

import codecs
import json
import os
import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from sprat.checkpoints.folders import CONFIG_FILE, GENERATION_FILE, read_json, weight_files
from sprat.checkpoints.opening import SETTINGS_FILES
from sprat.checkpoints.publishing import WORK_FOLDER
from sprat.checkpoints.schemes.manifest import CONFIG_KEY, is_manifest

COPIED_KEY = "copied_files"  # In the manifest, so that they can leave with their model.
TOKENIZER_FILES = ["tokenizer*", "vocab.*", "*.model", "*.tiktoken", "tekken.json"]
# The same float weights again.
OTHER_RUNTIMES = [
    *("pytorch_model*.bin*", "tf_model*.h5*", "flax_model*.msgpack*", "rust_model.ot"),
    *("consolidated*.safetensors*", "consolidated*.pth", "original/*.pth"),
    *("onnx/*", "openvino/*", "coreml/*", "*.gguf", "*.tflite"),
]
_WEIGHTS = ["model*.safetensors", "*.safetensors.index.json"]
# What loaders read from a model's folder, whoever put it there.
_READ_BY_LOADERS = [
    *(*TOKENIZER_FILES, *OTHER_RUNTIMES, *_WEIGHTS, "gptq_model*", "adapter_model.*"),
    *(CONFIG_FILE, "*_config.json", "config_*.json", "modules.json", "[0-9]_*/*"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "normalizer.json"),
    *("chat_template.*", "additional_chat_templates/*", "custom_generate/*"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py"),
]
_HOUSEKEEPING = (".git", ".cache", "__pycache__")
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def files_to_copy(source: Path, out: Path) -> list[Path]:
    """Relative to `source`."""
    own = {Path(CONFIG_FILE), *(path.relative_to(source) for path in weight_files(source))}
    names = _files_in(source, follow_links=True, apart_from=out)
    return [n for n in names if n not in own and not _is_any(n, [*OTHER_RUNTIMES, *_WEIGHTS])]


def is_settings(name: Path) -> bool:
    """Whether it says how a model was quantized."""
    return str(name) in SETTINGS_FILES


def copy_files(source: Path, names: Iterable[Path], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    # transformers passes over this file in silence, and so its EOS ids, if it starts with a BOM.
    generation = folder / GENERATION_FILE
    if generation.exists() and generation.read_bytes().startswith(_BOMS):
        generation.write_text(json.dumps(read_json(generation), indent=2) + "\n")


def files_of_earlier_model(out: Path) -> list[Path]:
    """Any others are the user's own, and stay."""
    try:
        manifest = read_json(out / CONFIG_FILE).get(CONFIG_KEY, {})
    except (FileNotFoundError, ValueError):
        manifest = {}
    copied = manifest.get(COPIED_KEY) if is_manifest(manifest) else None
    return [
        out / name
        for name in _files_in(out, follow_links=False)
        if _is_any(name, _READ_BY_LOADERS) or (isinstance(copied, list) and str(name) in copied)
    ]


def check_destination(source: Path, out: Path, overwrite: bool) -> None:
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, not a folder")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest} is not writable")
    _check_source_is_safe(source, out)
    is_taken = any(path.exists() and not path.name.endswith(WORK_FOLDER) for path in out.glob("*"))
    if is_taken and not overwrite:
        raise FileExistsError(f"{out} is not empty; give --overwrite to replace the model in it")


def _check_source_is_safe(source: Path, out: Path) -> None:
    """Raises if writing in `out` could change a file of `source`, or a link on the way to one."""
    out = out.resolve()
    if source.resolve().is_relative_to(out):
        raise ValueError(f"{out} holds the model itself, whose weights would be lost")
    for name in _files_in(source, follow_links=True, apart_from=out):
        path = source / name
        while not path.parent.resolve().is_relative_to(out) and path.is_symlink() and path.exists():
            path = path.parent / path.readlink()
        if path.parent.resolve().is_relative_to(out):
            raise ValueError(f"{source / name} is a link into {out}, and would be lost")
        if not (out / name).parent.resolve().is_relative_to(out):
            raise ValueError(f"{(out / name).parent} is a link that leads out of {out}")


def _files_in(folder: Path, follow_links: bool, apart_from: Path | None = None) -> list[Path]:
    names = []
    for parent, folders, files in os.walk(folder, followlinks=follow_links):
        folders[:] = [
            name
            for name in folders
            if not name.endswith((*_HOUSEKEEPING, WORK_FOLDER))
            and Path(parent).resolve() / name != (apart_from and apart_from.resolve())
        ]
        names += [Path(parent, name).relative_to(folder) for name in files]
    return sorted(names)


def _is_any(name: Path, patterns: Iterable[str]) -> bool:
    """A pattern with no folder in it matches only at the top."""
    is_nested = len(name.parts) > 1
    return any(("/" in p) == is_nested and fnmatch(str(name), p) for p in patterns)
