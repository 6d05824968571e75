"""`sprat run` puts this folder on the path of a command, and so of every Python that it starts.

sprat is imported once the program has imported transformers' models. Sooner would start torch
before the program has set its variables.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, path: str):  # type: ignore[no-untyped-def]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


_watching = _load("sprat_watching", os.path.join(_HERE, os.pardir, "integrations", "watching.py"))
_watching.after_import("transformers.modeling_utils", lambda: importlib.import_module("sprat"))

# The one that this has hidden, if there is one.
_others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
if (
    _theirs := importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
) and _theirs.origin:
    _load("sitecustomize", _theirs.origin)
