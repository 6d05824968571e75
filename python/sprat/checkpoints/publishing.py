"""Writes several files into a folder, all or none."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yields a folder to write in. Nothing is replaced until every file in it is wholly on disk."""
    exists = folder.exists()
    if exists and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Within the folder if it can be, since it may be a mount point or its parent read-only.
    with tempfile.TemporaryDirectory(
        prefix=".saving-", dir=folder if exists else folder.parent
    ) as work:
        new, old = Path(work, "new"), Path(work, "old")
        new.mkdir()
        old.mkdir()
        yield new
        for path in filter(Path.is_file, new.rglob("*")):
            with path.open("rb") as written:
                os.fsync(written.fileno())
        if exists:
            _exchange(new, folder, old)
        else:
            os.rename(new, folder)


def _exchange(new: Path, folder: Path, old: Path) -> None:
    """The old files all leave before a new one comes, so no crash can leave a mix that loads."""
    names = sorted(path.name for path in new.iterdir())
    moves = [(folder / name, old / name) for name in names if os.path.lexists(folder / name)]
    moves += [(new / name, folder / name) for name in names]
    try:
        for source, target in moves:
            os.rename(source, target)
    except BaseException:
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                os.rename(target, source)
        raise
