"""Parses the command line and runs a subcommand."""

import argparse
import sys
from collections.abc import Sequence

import sprat
from sprat.cli import demo, doctor, export, modulefile, quantize, run, selftest
from sprat.cli.bench import command as bench

_COMMANDS = {
    "demo": demo,
    "quantize": quantize,
    "export": export,
    "run": run,
    "doctor": doctor,
    "selftest": selftest,
    "bench": bench,
    "modulefile": modulefile,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sprat", description="Low-bit linear layers for PyTorch.")
    parser.add_argument("--version", action="version", version=f"sprat {sprat.__version__}")
    subcommands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # No abbreviations: a later flag could make one ambiguous.
        subcommand = subcommands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(subcommand)
        subcommand.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"sprat {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
