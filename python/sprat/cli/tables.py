"""The tables that the commands print."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    columns = (Column(title, justify="right") for title in header[1:])
    table = Table(header[0], *columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # Wider than any table, since a figure must never be cut to fit a terminal.
    Console(width=10_000, markup=False).print("", table)


def print_changes(format: str, before: dict[str, float], after: dict[str, float]) -> None:
    rows = [
        [label, f"{old:.2f}", f"{after[label]:.2f}", f"{after[label] / old:.3f}"]
        for label, old in before.items()
    ]
    print_table(["", "original", format, "ratio"], rows)
