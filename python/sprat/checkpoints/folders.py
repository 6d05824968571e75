"""Finds a checkpoint's folder, here or on the Hub, and reads its JSON."""

import json
import os
from pathlib import Path
from typing import Any

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
WEIGHTS_FILE = "model.safetensors"


def is_hub_name(source: str | os.PathLike[str]) -> bool:
    if not isinstance(source, str) or os.path.exists(source):
        return False
    return not source.startswith((".", "/", "~")) and source.count("/") <= 1


def local_folder(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A name that is no folder here is downloaded, or with no network taken from the cache."""
    if not is_hub_name(source):
        folder = Path(source).expanduser()
        if not folder.is_dir():
            raise FileNotFoundError(f"there is no folder {source}")
        if revision is not None:
            raise ValueError(f"{source} is a folder, and only a Hub name has a revision")
        return folder
    import huggingface_hub

    name = os.fspath(source)
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=["*.json", "*.safetensors"],
                ignore_patterns=["*/*"],
                local_files_only=not hub_answers(name),
            )
        )
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"there is no folder {name}, and it cannot be fetched from the Hub: {error}"
        ) from None


def hub_answers(name: str) -> bool:
    """One try, where the loaders would retry for minutes on a node with no network."""
    import huggingface_hub

    url = huggingface_hub.hf_hub_url(name, CONFIG_FILE)
    try:
        huggingface_hub.get_session().head(url, timeout=15)
    except Exception:  # Its HTTP library, and so the type, changes from version to version.
        return False
    return True


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())  # From bytes, which allows a BOM and UTF-16.
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path.name} does not hold a JSON object")
    return document
