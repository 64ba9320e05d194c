"""One bar for each race."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure as Plot

from benchmarks.figures import Figure

_FASTER, _SLOWER = "#2a6fb0", "#c9762b"


def draw(figures: Sequence[Figure], path: Path) -> None:
    races = sorted((f for f in figures if f.is_race), key=lambda figure: -figure.ratio)
    speeds = [1 / figure.ratio for figure in races]
    plot = Plot(figsize=(9, 1 + 0.32 * len(races)), layout="constrained")
    axes = plot.subplots()
    bars = axes.barh(
        [f"{figure.work} ({figure.against})" for figure in races],
        speeds,
        color=[_FASTER if speed >= 1 else _SLOWER for speed in speeds],
    )
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Times as fast as the rival. Only we verify.")
    axes.spines[["top", "right"]].set_visible(False)
    plot.savefig(path, dpi=110)
