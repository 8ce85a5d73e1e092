"""Draws the times that `suite.py --json` wrote: `chart.py TIMES.json CHART.png`."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

CONTENDERS = {
    "eager": ("eager", "#c4c4c4"),
    "inductor": ("Inductor", "#8c8c8c"),
    "onnxruntime": ("torch.onnx.export", "#4d4d4d"),
    "live": ("ortbridge, live weights", "#8fbfe8"),
    "frozen": ("ortbridge, frozen", "#1565b0"),
    "ortbridge": ("ortbridge", "#1565b0"),
}


def draw(axes: Any, title: str, times: dict[str, dict[str, float]]) -> None:
    names = [name for name in CONTENDERS if name in next(iter(times.values()))]
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        label, colour = CONTENDERS[name]
        places = [i + (index + 0.5) * width - 0.4 for i in range(len(times))]
        shares = [100 * row["roof"] / row[name] for row in times.values()]
        axes.bar(places, shares, width, label=label, color=colour)
    axes.axhline(100, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(times)), list(times))
    axes.set_title(title, loc="left")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    source, target = sys.argv[1:]
    results = json.loads(Path(source).read_text())
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    draw(left, "Inference", results["inference"])
    draw(right, "Training step", results["training"])
    left.set_ylabel("speed, in % of the roof")
    figure.suptitle(f"Higher is faster. {results['processor']}")
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main()
