"""The tensors of one or several safetensors files, read one at a time."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sprat.checkpoints.folders import WEIGHTS_FILE, read_json

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SLAB_ELEMENTS = 1 << 21
_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Entry(NamedTuple):
    path: Path
    key: str  # In the file. The model may have another name for it.
    dtype: torch.dtype | str  # The file's word for it, if sprat has no use for the type.
    shape: tuple[int, ...]


def weight_files(folder: Path) -> list[Path]:
    """AutoGPTQ names its files after their settings, so any name will do if it is the only one."""
    for pattern in (WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", "*.safetensors.index.json", None):
        found = sorted(folder.glob(pattern or "[!.]*.safetensors"))
        if len(found) > 1:
            raise ValueError(f"it has both {found[0].name} and {found[1].name}, and no index")
        if found:
            return _indexed_files(found[0]) if found[0].suffix == ".json" else found
    pickles = [path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth")]
    hint = f", and sprat never opens pickles such as {min(pickles)}" if pickles else ""
    raise FileNotFoundError(f"it has no {WEIGHTS_FILE}{hint}")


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


class Tensors:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.entries: dict[str, Entry] = {}
        self._versions = {path: _version(path) for path in paths}
        self.size_in_bytes = sum(size for size, _ in self._versions.values())
        self._used: set[str] = set()
        for path in self._versions:
            with self._open(path) as file:
                self._add(path, file)

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        import safetensors

        try:
            with safetensors.safe_open(path, "pt") as file:
                if _version(path) != self._versions[path]:
                    raise ValueError(f"{path.name} changed while it was being read")
                yield file
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path.name} is damaged: {error}") from None

    def _add(self, path: Path, file: Any) -> None:
        for key in file.keys():  # noqa: SIM118
            if key in self.entries:
                raise ValueError(f"{key} is in both {self.entries[key].path.name} and {path.name}")
            header = file.get_slice(key)
            dtype = _DTYPES.get(header.get_dtype(), header.get_dtype())
            self.entries[key] = Entry(path, key, dtype, tuple(header.get_shape()))
        try:
            aliases = json.loads((file.metadata() or {}).get("aliases", "{}"))
            self.entries |= {name: self.entries[first] for name, first in aliases.items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the aliases in {path.name} are malformed: {error!r}") from None

    def rename(self, new_name: Callable[[str], str]) -> None:
        self.entries = {new_name(name): entry for name, entry in self.entries.items()}

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise ValueError(f"the checkpoint lacks tensor {name}")
        return self.entries[name]

    def check(self, name: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int]) -> Entry:
        entry = self.entry(name)
        if entry.dtype not in dtypes or entry.shape not in map(tuple, shapes):
            raise ValueError(
                f"{entry.key} must be {' or '.join(map(str, dtypes))} of shape {list(shapes[0])}, "
                f"but is {entry.dtype} of shape {list(entry.shape)}"
            )
        return entry

    def read(
        self, name: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int]
    ) -> torch.Tensor:
        """In the first of `shapes`, though the file may have any of them."""
        entry = self.check(name, dtypes, *shapes)
        self.pass_over(name)
        assert isinstance(entry.dtype, torch.dtype)
        tensor = torch.empty(tuple(shapes[0]), dtype=entry.dtype)
        # A mapped page counts as memory until its file is closed, so that is done often.
        for number, slab in enumerate(tensor.view(-1).split(_SLAB_ELEMENTS)):
            with self._open(entry.path) as file:
                slab.copy_(file.get_tensor(entry.key).view(-1).split(_SLAB_ELEMENTS)[number])
        return tensor

    def pass_over(self, name: str) -> None:
        self._used.add(name)

    def unused(self) -> list[str]:
        return sorted(self.entries.keys() - self._used)


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class LayerTensors:
    """What a checkpoint has for one of a model's linear layers."""

    tensors: Tensors
    name: str
    out_features: int
    in_features: int
    class_name: str

    @property
    def saved_name(self) -> str:
        """As the checkpoint and its config have it."""
        parts = (self.has(part) and self.entry(part) for part in _CODES)
        return next((entry.key.rpartition(".")[0] for entry in parts if entry), self.name)

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors.entries

    def entry(self, part: str) -> Entry:
        return self.tensors.entry(f"{self.name}.{part}")

    def read(
        self, part: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int]
    ) -> torch.Tensor:
        return self.tensors.read(f"{self.name}.{part}", dtypes, *shapes)

    def pass_over(self, *parts: str) -> None:
        for part in parts:
            self.tensors.pass_over(f"{self.name}.{part}")


_CODES = ("weight", "qweight", "weight_packed", "compressed")
