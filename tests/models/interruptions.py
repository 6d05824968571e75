"""Stops a save at each change that it makes to the file system."""

import contextlib
import resource
import shutil
import sys

CHANGES = ("os.chmod", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink")
_listeners = []


def _audit(event, arguments):
    if _listeners and (event in CHANGES or (event == "open" and "w" in str(arguments[1]))):
        listener = _listeners.pop()  # So that it does not hear itself.
        try:
            listener()
        finally:
            _listeners.append(listener)


sys.addaudithook(_audit)


@contextlib.contextmanager
def before_each_step(listener):
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.clear()


def left_by_kills(save, folder, scratch):
    """Copies of `folder`, as a kill before each step of `save()` would leave it."""
    copies = []

    def copy():
        copies.append(scratch / str(len(copies)) / folder.name)
        shutil.copytree(folder.parent, copies[-1].parent, symlinks=True)

    with before_each_step(copy):
        save()
    return copies


@contextlib.contextmanager
def failing_at(step, error):
    """Yields a list, which stays empty if there were not that many steps."""
    steps, raised = [], []

    def count():
        steps.append(None)
        if len(steps) == step:
            raised.append(error)
            raise error

    with before_each_step(count):
        yield raised


@contextlib.contextmanager
def room_for(size):
    """No file can grow past `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    """Of each file that a reader would find there, apart from a save's own work."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        str(name): (folder / name).read_bytes()
        for name in paths
        if not name.parts[0].endswith(".saving")
    }
