"""The docs' plots. Each file holds the rows that it shows, since its pixels vary with the fonts."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from benchmarks.figures.results import Results
from benchmarks.records import Row, number

_COLOURS = {
    "Floor": "#222222",
    "PyTorch": "#e69f00",
    "Keras, Graph": "#888888",
    "Keras, XLA": "#c4c4c4",
    "Ours, Graph": "#0072b2",
    "Ours, XLA": "#56b4e9",
}


@dataclasses.dataclass(frozen=True)
class Plot:
    path: Path
    rows: Callable[[Results], Sequence[Row]]
    draw: Callable[[Sequence[Row]], Figure]

    def save(self, found: Results) -> None:
        rows = self.rows(found)
        self.draw(rows).savefig(self.path, dpi=110, metadata={"Description": json.dumps(rows)})

    def shows(self, found: Results) -> bool:
        with Image.open(self.path) as image:
            return image.info.get("Description") == json.dumps(self.rows(found))


def _times(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(10, 1.3 + 0.375 * len(rows)), layout="constrained")
    panels: Any = figure.subplots(1, 2, sharey=True)
    for panel, scale, title in zip(panels, (1, 10), ("Usual size", "Ten times"), strict=True):
        shown = [row for row in rows if row["batch times"] == scale]
        for place, (side, colour) in enumerate(_COLOURS.items()):
            heights = [index + (place - 2.5) / 7 for index in range(len(shown))]
            values = [row[side] for row in shown]
            bars = panel.barh(heights, values, 1 / 7, color=colour, label=side)
            panel.bar_label(bars, [f" {number(value)}" for value in values], fontsize=7)
        panel.set(title=title, xscale="log", xlabel="ms, forward and backward: shorter is better")
        panel.margins(x=0.12, y=0.01)
    panels[0].set_yticks(range(len(shown)), [row["work"].replace(", ", "\n") for row in shown])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    return figure


def _depths(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    panel, depths = figure.subplots(), sorted({row["depth"] for row in rows})
    for name in dict.fromkeys(row["variant"] for row in rows):
        sizes = [row["activations"] for row in rows if row["variant"] == name]
        panel.plot(depths, sizes, "x--" if name == "keras.remat" else "o-", label=name)
    panel.set(xlabel="Blocks", ylabel="Activation memory (MiB)", xscale="log", yscale="log")
    panel.set_xticks(depths, map(str, depths))
    panel.yaxis.set_major_formatter("{x:.0f}")
    panel.minorticks_off()
    panel.set_yticks([10, 30, 100, 300, 1000])
    panel.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    return figure


PLOTS = (
    Plot(Path("docs/benchmarks.png"), lambda found: found.rows("overview", unit="ms"), _times),
    Plot(Path("docs/memory_by_depth.png"), lambda found: found.rows("depth"), _depths),
)
