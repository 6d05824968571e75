"""Run a Python program that never imports sprat, so that it can open sprat's checkpoints."""

import argparse
import os
from pathlib import Path

import sprat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="-- COMMAND", nargs=argparse.REMAINDER)


def run(options: argparse.Namespace) -> None:
    """The command takes this process's place, and so has its signals and its exit status."""
    command = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not command:
        raise ValueError("give a command, as in: sprat run -- lm_eval --model hf ...")
    startup = Path(sprat.__file__).with_name("startup")
    path = os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")]))
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
    except OSError as error:
        raise OSError(f"cannot run {command[0]}: {error.strerror}") from None
