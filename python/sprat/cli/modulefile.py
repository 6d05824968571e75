"""Print an environment module for an installed prefix, for Lmod or Environment Modules."""

import argparse
import os
import re
import sys
from pathlib import Path

_DESCRIPTION = "sprat: low-bit and 2:4-sparse linear layers for PyTorch"
_ABSENT = "sprat is not installed for this kind of processor: "
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}  # As uname names them.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prefix",
        type=Path,
        nargs="+",
        action="extend",
        help="one, or one for each kind of processor (default: this one)",
    )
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
    prefixes = [Path(os.path.abspath(prefix)) for prefix in options.prefix or [sys.prefix]]
    for prefix in prefixes:
        if not (prefix / "bin" / "sprat").is_file():
            raise FileNotFoundError(f"sprat is not installed in {prefix}: it has no bin/sprat")
        if ":" in str(prefix):
            raise ValueError(f"{prefix} has a colon, so it cannot be on the PATH")
    for text in [*map(str, prefixes), *options.depends_on]:
        if not text.isprintable():
            raise ValueError(f"{text!r} has a character that module files cannot hold")
        # Lmod turns Tcl into Lua without escaping, and Tcl decodes by the user's locale.
        if options.language == "tcl" and (re.search(r'["\\]|\]===\]', text) or not text.isascii()):
            raise ValueError(f"{text!r} may be misread in a Tcl module file; use --language lua")
    write = _lua if options.language == "lua" else _tcl
    where = prefixes[0] if len(prefixes) == 1 else _by_machine(prefixes)
    print("\n".join(write(where, options.depends_on)))


def _by_machine(prefixes: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for prefix in prefixes:
        with (prefix / "bin" / "python").open("rb") as file:
            header = file.read(20)
        machine = _ELF_MACHINES.get(int.from_bytes(header[18:], "little"))
        if machine is None or not header.startswith(b"\x7fELF"):
            raise ValueError(f"{file.name} is no program for x86_64 or aarch64")
        if found.setdefault(machine, prefix) != prefix:
            raise ValueError(f"{found[machine]} and {prefix} are both for {machine}")
    return found


def _lua(where: Path | dict[str, Path], dependencies: list[str]) -> list[str]:
    def quoted(text: object) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", str(text)) + '"'

    choice = [f"local root = {quoted(where)}"]
    if isinstance(where, dict):
        choice = [
            'local machine = posix.uname("%m")',
            f"local roots = {{{', '.join(f'{m} = {quoted(path)}' for m, path in where.items())}}}",
            "local root = roots[machine]",
            f"if not root then LmodError({quoted(_ABSENT)} .. machine) end",
        ]
    return [
        f"whatis({quoted(_DESCRIPTION)})",
        'conflict("sprat")',
        *choice,
        *(f"depends_on({quoted(name)})" for name in dependencies),
        'setenv("SPRAT_ROOT", root)',
        'prepend_path("PATH", root .. "/bin")',
    ]


def _tcl(where: Path | dict[str, Path], dependencies: list[str]) -> list[str]:
    def quoted(text: object) -> str:
        return '"' + re.sub(r"[$\[\]{}]", r"\\\g<0>", str(text)) + '"'

    choice = [f"set root {quoted(where)}"]
    if isinstance(where, dict):
        choice = [
            "set machine [uname machine]",
            *(f"set roots({machine}) {quoted(path)}" for machine, path in where.items()),
            f'if {{![info exists roots($machine)]}} {{ error "{_ABSENT}$machine" }}',
            "set root $roots($machine)",
        ]
    return [
        "#%Module1.0",
        f"module-whatis {quoted(_DESCRIPTION)}",
        "conflict sprat",
        *choice,
        *(f"module load {quoted(name)}" for name in dependencies),
        "setenv SPRAT_ROOT $root",
        'prepend-path PATH "$root/bin"',
    ]
