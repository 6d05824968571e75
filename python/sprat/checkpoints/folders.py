"""Finds a checkpoint's folder, here or on the Hub, and its files."""

import json
import os
from pathlib import Path
from typing import Any

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
# AutoGPTQ names its files after their settings, so any name will do if it is the only one.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json")


def local_folder(source: str | os.PathLike[str], revision: str | None, **patterns: Any) -> Path:
    """A name that is no folder here is downloaded, or with no network taken from the cache."""
    name, folder = os.fspath(source), Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"{name} is a folder, and only a Hub name has a revision")
        return folder
    if name is not source or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}")
    import huggingface_hub as hub

    try:
        if hub_answers(name):
            return Path(hub.snapshot_download(name, revision=revision, **patterns))
        # By one file, since whatever filled the cache may have had no use for the others.
        config = hub.hf_hub_download(name, CONFIG_FILE, revision=revision, local_files_only=True)
        return Path(config).parent
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"no folder {name}, here or on the Hub: {error}") from None


def hub_answers(name: str) -> bool:
    """One try, where the loaders would retry for minutes on a node with no network."""
    import huggingface_hub as hub

    try:
        reply = hub.get_session().head(hub.hf_hub_url(name, CONFIG_FILE), timeout=15)
        return bool(reply.status_code < 400)
    except Exception:  # Its HTTP library, and so the type, changes from version to version.
        return False


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"it has no {path.name}")
    try:  # From bytes, which allows a BOM and UTF-16.
        document = json.loads(path.read_bytes(), object_hook=untagged)
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path.name} does not hold a JSON object")
    return document


def untagged(entry: dict[str, Any]) -> Any:
    """transformers writes infinity as an object, since JSON has no word for it."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def weight_files(folder: Path) -> list[Path]:
    for pattern in (*_WEIGHTS, "[!.]*.safetensors"):
        found = sorted(filter(Path.is_file, folder.glob(pattern)))
        if len(found) > 1:
            raise ValueError(f"it has both {found[0].name} and {found[1].name}, and no index")
        if found:
            return _indexed_files(found[0]) if found[0].suffix == ".json" else found
    pickles = [path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth")]
    hint = f", and sprat never opens pickles such as {min(pickles)}" if pickles else ""
    raise FileNotFoundError(f"it has no {_WEIGHTS[0]}{hint}")


def _indexed_files(index: Path) -> list[Path]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f"{index.name} has no weight_map from tensors to files")
    names = sorted(set(files.values()))
    for name in names:
        if Path(name).name != name:
            raise ValueError(f"{index.name} names {name!r}, which is not a file beside it")
        if not (index.parent / name).is_file():
            raise FileNotFoundError(f"it has no {name}, which {index.name} names")
    return [index.parent / name for name in names]
