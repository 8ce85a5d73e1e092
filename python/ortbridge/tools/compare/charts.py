"""The plots. They show only what gave the right answer, and name what did not."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from ortbridge.tools import whole_files
from ortbridge.tools.compare.results import Row, heading, shown

_OURS, _OTHER, _REFERENCE, _FAINT = "#d95f02", "#3b75af", "#8c8c8c", "#666666"
_STYLE = {
    "text.parse_math": False,  # A name may hold dollar signs.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "font.size": 10,
}


@dataclass
class Chart:
    file: str
    title: str
    column: str
    rows: list[Row]
    label: Callable[[Row], str] = lambda row: row["name"]
    # With this column along the x axis the chart has a line a label, and otherwise a bar a row.
    along: str | None = None


def _colour(name: str) -> str:
    if name.startswith(("ortbridge", "onnxrt")):
        return _OURS
    return _REFERENCE if name in ("eager", "torch.export") else _OTHER


def _bars(chart: Chart, good: list[Row]) -> Figure:
    good = sorted(good, key=lambda row: row[chart.column])
    failed = [row for row in chart.rows if row["status"] != "ok"]
    figure = Figure(figsize=(8, 1.2 + 0.34 * (len(good) + len(failed))), layout="constrained")
    axes = figure.subplots()
    stage = chart.column.removesuffix("_ms")
    right = 0.0
    for place, row in enumerate(good):
        value: float = row[chart.column]
        low, high = row.get(f"{stage}_p25_ms", value), row.get(f"{stage}_p75_ms", value)
        axes.barh(place, value, height=0.68, color=_colour(row["name"]))
        if high > low:
            axes.hlines(place, low, high, color="black", linewidth=1.2)
        axes.text(high, place, f"  {shown(value)}", va="center")
        right = max(right, high)
    for place, row in enumerate(failed, start=len(good)):
        reason = shown(row["status"])
        reason = reason if len(reason) <= 64 else f"{reason[:61]}..."
        axes.text(0, place, f"  {reason}", va="center", color=_FAINT, size=9, clip_on=True)
    labels = [shown(chart.label(row)) for row in good + failed]
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(0, 1.14 * right or 1), ylim=(len(labels) - 0.4, -0.6))
    axes.set_xlabel(f"{heading(chart.column)}, less is better")
    return figure


def _lines(chart: Chart, good: list[Row], along: str) -> Figure:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    names = list(dict.fromkeys(row["name"] for row in good))
    others = [name for name in names if _colour(name) == _OTHER]
    palette = dict(
        zip(others, [_OTHER, "#1b9e77", "#7570b3", "#e7298a"] * len(others), strict=False)
    )
    for label in dict.fromkeys(map(chart.label, good)):
        rows = sorted((row for row in good if chart.label(row) == label), key=lambda r: r[along])
        axes.plot(
            [row[along] for row in rows],
            [row[chart.column] for row in rows],
            "o--" if rows[0].get("precision") == "mixed" else "o-",
            color=palette.get(rows[0]["name"], _colour(rows[0]["name"])),
            label=shown(label),
        )
    axes.set(xlabel=heading(along), ylabel=f"{heading(chart.column)}, less is better", ylim=0)
    axes.set_xticks(sorted({row[along] for row in good}))
    axes.grid(axis="y", alpha=0.3)
    figure.legend(frameon=False, handlelength=3.5, loc="outside right center")
    return figure


def draw(chart: Chart, folder: Path) -> Path | None:
    """Writes the chart as a PNG, unless it has nothing to show."""
    path = folder / f"{chart.file}.png"
    good = [r for r in chart.rows if r["status"] == "ok" and r.get(chart.column) is not None]
    if not good:
        path.unlink(missing_ok=True)
        return None
    with matplotlib.rc_context(_STYLE):
        figure = _lines(chart, good, chart.along) if chart.along else _bars(chart, good)
        figure.axes[0].set_title(chart.title)
        with whole_files.replacing(path) as draft:
            figure.savefig(draft, dpi=130)
    return path
