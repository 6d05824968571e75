"""Speed-up over the float layer, against the number of tokens."""

from pathlib import Path

from sprat.cli.bench.layers import Timing, by_kernel


def draw(path: Path, title: str, blocks: list[list[Timing]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 4.5 * len(blocks), 4), layout="constrained")
    panels = figure.subplots(1, len(blocks), sharey=True, squeeze=False)[0]
    for panel, timings in zip(panels, blocks, strict=True):
        (baseline, floats), *others = by_kernel(timings).items()
        tokens = [timing.tokens for timing in floats]
        panel.axhline(1, color="gray", linewidth=1, linestyle="--")
        for name, row in reversed(others):
            speedups = [a.microseconds / b.microseconds for a, b in zip(floats, row, strict=True)]
            panel.plot(tokens, speedups, marker="o", markersize=3, label=name)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:.0f}")
        panel.set(title=timings[0].block, xlabel="tokens")
        panel.grid(alpha=0.3)
        panels[0].set_ylabel(f"speed-up over {baseline}")
    panels[0].set_ylim(bottom=0)
    panels[-1].legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=100)
