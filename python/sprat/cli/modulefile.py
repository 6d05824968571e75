"""Print an environment module for an installed prefix, for Lmod or Environment Modules."""

import argparse
import os
import re
import sys
from pathlib import Path

_DESCRIPTION = "sprat: low-bit and 2:4-sparse linear layers for PyTorch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefix", type=Path, default=sys.prefix, help="default: this one")
    parser.add_argument(
        "--language", choices=["lua", "tcl"], default="lua", help="default: lua, for Lmod"
    )
    parser.add_argument(
        "--depends-on",
        nargs="+",
        default=[],
        metavar="MODULE",
        help="modules to load first, such as a site's PyTorch",
    )


def run(options: argparse.Namespace) -> None:
    # Not resolved: a site's stable link is the path that should be kept.
    prefix = Path(os.path.abspath(options.prefix))
    if not (prefix / "bin" / "sprat").is_file():
        raise FileNotFoundError(f"sprat is not installed in {prefix}: it has no bin/sprat")
    if ":" in str(prefix):
        raise ValueError(f"{prefix} has a colon, so it cannot be on the PATH")
    for text in [str(prefix), *options.depends_on]:
        if not text.isprintable():
            raise ValueError(f"{text!r} has a character that module files cannot hold")
        # Lmod turns Tcl into Lua without escaping, and Tcl decodes by the user's locale.
        if options.language == "tcl" and (re.search(r'["\\]|\]===\]', text) or not text.isascii()):
            raise ValueError(f"{text!r} may be misread in a Tcl module file; use --language lua")
    write = _lua if options.language == "lua" else _tcl
    print("\n".join(write(prefix, options.depends_on)))


def _lua(prefix: Path, dependencies: list[str]) -> list[str]:
    def quoted(text: object) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", str(text)) + '"'

    return [
        f"whatis({quoted(_DESCRIPTION)})",
        'conflict("sprat")',
        *(f"depends_on({quoted(name)})" for name in dependencies),
        f'setenv("SPRAT_ROOT", {quoted(prefix)})',
        f'prepend_path("PATH", {quoted(prefix / "bin")})',
    ]


def _tcl(prefix: Path, dependencies: list[str]) -> list[str]:
    def quoted(text: object) -> str:
        return '"' + re.sub(r"[$\[\]{}]", r"\\\g<0>", str(text)) + '"'

    return [
        "#%Module1.0",
        f"module-whatis {quoted(_DESCRIPTION)}",
        "conflict sprat",
        *(f"module load {quoted(name)}" for name in dependencies),
        f"setenv SPRAT_ROOT {quoted(prefix)}",
        f"prepend-path PATH {quoted(prefix / 'bin')}",
    ]
