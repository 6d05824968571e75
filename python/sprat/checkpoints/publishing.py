"""Replaces several files of a folder in one step, on any file system that has symbolic links.

Each name first becomes a link, through `current`, to the file that it was. One rename then turns
`current` from the old files to the new, and last the links give way to what they lead to.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from sprat.checkpoints.folders import CONFIG_FILE

WORK_FOLDER = ".saving"


@contextlib.contextmanager
def publishing(folder: Path, outdated: Callable[[Path], list[Path]]) -> Iterator[Path]:
    """Yields a folder to write in. `outdated` lists the files of `folder` that go, or raises."""
    folder = folder.expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Within the folder if it can be, since it may be a mount point or its parent read-only.
    beside = folder.parent / f".{folder.name}{WORK_FOLDER}"
    work = folder / WORK_FOLDER if folder.exists() else beside
    with _opened(work.parent) as lock:
        with contextlib.suppress(OSError):  # Some clusters' file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        _settle(folder, work)  # After a save that was killed.
        going = outdated(folder)
        try:
            work.mkdir(mode=0o700)
            (work / "new").mkdir()
            yield work / "new"
            _switch(folder, work, going)
        finally:
            _settle(folder, work)


def _switch(folder: Path, work: Path, going: list[Path]) -> None:
    names = _names_in(work / "new")
    # A file with a new name, such as a shard, is as private as the most private that goes.
    modes = [path.stat().st_mode & 0o666 for path in (work / "new", *filter(Path.exists, going))]
    for name in names:
        new, old = work / "new" / name, folder / name
        with _opened(new) as file:
            os.fsync(file)
        with contextlib.suppress(OSError):  # Not every file system has modes.
            new.chmod(old.stat().st_mode if old.exists() else min(modes))
    if not folder.exists():
        return os.rename(work / "new", folder)
    try:
        (work / "current").symlink_to("old")
    except OSError as error:  # With no links, files can be added safely, but not replaced.
        if going or any((folder / name).exists() or len(name.parts) > 1 for name in names):
            raise OSError(f"cannot replace files in {folder}; name a new folder: {error}") from None
        for name in sorted(names, key=Path(CONFIG_FILE).__eq__):
            os.rename(work / "new" / name, folder / name)
        return
    work.chmod(0o755)
    for name in names | {path.relative_to(folder) for path in going}:
        path, kept = folder / name, work / "old" / name
        for parent in (path.parent, kept.parent):
            parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            kept.symlink_to(path.resolve())
        elif path.exists():
            try:
                os.link(path, kept)
            except OSError:  # It is someone else's, or there are no hard links here.
                shutil.copy2(path, kept)
        _link(path, os.path.relpath(work / "current" / name, path.parent), work)
    _link(work / "current", "new", work)


def _link(path: Path, target: str, work: Path) -> None:
    (work / "link").symlink_to(target)
    os.replace(work / "link", path)


def _settle(folder: Path, work: Path) -> None:
    """Makes plain files of whichever model is current. Every step leaves that model whole."""
    for name in _names_in(work / "old") | _names_in(work / "new"):
        path, source = folder / name, work / "current" / name
        if path.is_symlink() and os.readlink(path) == os.path.relpath(source, path.parent):
            os.replace(source, path) if os.path.lexists(source) else path.unlink()
            with contextlib.suppress(OSError):
                os.removedirs(path.parent)  # Only if that has left it empty.
    shutil.rmtree(work, ignore_errors=True)


def _names_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
