"""Plain-text tables."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for label, *cells in rows
    )


def format_changes(format: str, before: dict[str, float], after: dict[str, float]) -> str:
    rows = [
        [label, f"{old:.2f}", f"{after[label]:.2f}", f"{after[label] / old:.3f}"]
        for label, old in before.items()
    ]
    return format_table([["", "original", format, "ratio"], *rows])
