"""The folder in which a quantization keeps its finished blocks."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from sprat.checkpoints.publishing import WORK_FOLDER

_BLOCKS = f".blocks{WORK_FOLDER}"


@contextlib.contextmanager
def work_folder(out: Path, fingerprint: str, is_costly: bool) -> Iterator[Path]:
    """Costly blocks outlive a failure, for the next run that has the same fingerprint."""
    out = out.resolve()
    beside = out.parent / f".{out.name}{_BLOCKS}"
    work = out / _BLOCKS if out.exists() and not beside.exists() else beside
    work.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, mark = os.open(work, os.O_RDONLY), work / "fingerprint"
    try:
        _lock(descriptor, out)
        if not (mark.exists() and mark.read_text() == fingerprint):
            for path in work.iterdir():
                path.unlink()
            mark.write_text(fingerprint)
        if done := len([*work.glob("*.safetensors")]):
            print(f"Resuming after {done} blocks, which are in {work}", flush=True)
        try:
            yield work
        except BaseException:
            if not (is_costly and any(work.glob("*.safetensors"))):
                shutil.rmtree(work)
            raise
        shutil.rmtree(work)
    finally:
        os.close(descriptor)


def _lock(descriptor: int, out: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RuntimeError(f"another command is quantizing into {out}") from None
    except OSError:  # Some clusters' file systems have no locks.
        pass
