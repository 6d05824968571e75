"""Plugs sprat into transformers and PEFT once both sides are imported, in either order.

Neither has entry points for quantizers, and both take seconds to import.
"""

import functools
import importlib
import warnings

from sprat.integrations.watching import after_import

# The module that each plug-in waits for.
_PLUGINS = {"transformers.modeling_utils": "plugin", "peft": "adapters"}


def register_plugins() -> None:
    for name in _PLUGINS:
        after_import(name, functools.partial(_plug_into, name))


def _plug_into(name: str) -> None:
    try:
        importlib.import_module(f"sprat.integrations.{_PLUGINS[name]}")
    except (AttributeError, ImportError) as error:  # Someone else's import must go on.
        library = name.partition(".")[0]
        warnings.warn(f"sprat cannot plug into this {library}: {error}", stacklevel=1)
