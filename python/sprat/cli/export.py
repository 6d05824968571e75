"""Write a quantized model as compressed-tensors, which opens without sprat."""

import argparse
from pathlib import Path

import sprat
from sprat.checkpoints.publishing import publishing
from sprat.cli import other_files
from sprat.cli.sources import source_folder
from sprat.integrations.export import write_exported
from sprat.integrations.save import SHARD_SIZE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder that sprat opens")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="allow an OUT that is not empty")


def run(options: argparse.Namespace) -> None:
    source, out = source_folder(options.model), options.out.expanduser()
    other_files.check_destination(source, out, options.overwrite)
    model = sprat.load(source)
    copied = [
        name for name in other_files.files_to_copy(source, out) if not other_files.is_settings(name)
    ]
    with publishing(out, other_files.files_of_earlier_model) as staging:
        write_exported(model, staging, SHARD_SIZE)
        other_files.copy_files(source, copied, staging)
    print(f"Saved {out}")
