"""Throughput and lag, as images. No name from a database goes into one."""

import base64
import io
from collections.abc import Sequence

import pandas as pd
from matplotlib import dates, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from migration_assets.model.report import Load

_STYLE = {
    "axes.edgecolor": "#aab2bd",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#e8ebef",
}
_INK = "#2563a8"
_STEPS = 120
# A load is too brief to show on an axis that is shorter.
_MARGIN = pd.Timedelta(seconds=2)
_UNITS = {1: "1 s", 10: "10 s", 60: "1 min", 600: "10 min", 3600: "1 h", 86400: "1 d"}
_UNITS |= {30 * 86400: "30 d", 365 * 86400: "1 y"}


def plots(loads: Sequence[Load]) -> dict[str, str]:
    """Draws the plots that have data, and returns them as data URLs by name."""
    if not loads:
        return {}
    frame = pd.DataFrame(map(vars, loads))
    frame["end"] = pd.to_datetime(frame["at"], unit="s")
    frame["start"] = frame["end"] - pd.to_timedelta(frame["seconds"], unit="s")
    drawings = {"throughput": _throughput}
    if frame["lag_seconds"].notna().any():
        drawings["lag"] = _lag
    images = {}
    with rc_context(_STYLE):  # type: ignore[arg-type]
        for name, draw in drawings.items():
            axes = Figure(figsize=(5.6, 2.3), layout="constrained").subplots()
            draw(axes, frame)
            axes.set_xlim(frame["start"].min() - _MARGIN, frame["end"].max() + _MARGIN)
            images[name] = _image(axes)
    return images


def rates(frame: pd.DataFrame) -> pd.Series:
    """Computes rows a second over time, with each load spread over its duration."""
    edges = pd.date_range(frame["start"].min(), frame["end"].max(), periods=_STEPS + 1)
    length = (frame["end"] - frame["start"]).dt.total_seconds().clip(lower=1e-6)
    arrived = [
        (frame["rows"] * (1 + (edge - frame["end"]).dt.total_seconds() / length).clip(0, 1)).sum()
        for edge in edges
    ]
    step = max((edges[1] - edges[0]).total_seconds(), 1e-6)
    return pd.Series(arrived, edges).diff().shift(-1).fillna(0) / step


def _throughput(axes: Axes, frame: pd.DataFrame) -> None:
    rate = rates(frame)
    axes.fill_between(rate.index, rate, step="post", color=_INK, linewidth=0.5, zorder=2)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def _lag(axes: Axes, frame: pd.DataFrame) -> None:
    known = frame.dropna(subset="lag_seconds")
    axes.plot(
        known["end"], known["lag_seconds"], "o", color=_INK, markersize=4, alpha=0.6, clip_on=False
    )
    axes.set_yscale("symlog", linthresh=1)
    axes.set_yticks([0, *_UNITS], ["0", *_UNITS.values()])
    axes.minorticks_off()
    axes.set_ylim(0, max(2 * known["lag_seconds"].max(), 12))


def _image(axes: Axes) -> str:
    locator = dates.AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    image = io.BytesIO()
    axes.figure.savefig(image, format="png", dpi=200)  # type: ignore[union-attr]
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
