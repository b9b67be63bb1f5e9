"""Prints the first tables of docs/benchmarks.md and draws its plot: `make bench`."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from absl import flags

from benchmarks import timing
from benchmarks.overview import measuring
from benchmarks.overview.measuring import Figures
from benchmarks.overview.works import WORKS

_SCALES = (1, 10)
_REPORTS = {"time": (measuring.milliseconds, "ms"), "memory": (measuring.mebibytes, "MiB")}
_COLOURS = {
    measuring.FLOOR: "#222222",
    measuring.PYTORCH: "#e69f00",
    "Keras, Graph": "#888888",
    "Keras, XLA": "#c4c4c4",
    "Ours, Graph": "#0072b2",
    "Ours, XLA": "#56b4e9",
}

WORK = flags.DEFINE_string("work", "", "Measure only the works whose names hold this.")
REPORTS = flags.DEFINE_multi_enum("report", list(_REPORTS), list(_REPORTS), "What to report.")
PLOT = flags.DEFINE_string("plot", "benchmarks.png", "Where to draw the times.")
flags.register_validator(WORK, lambda x: any(x in w for w in WORKS), f"must be in {list(WORKS)}")
flags.FLAGS.set_default("rounds", 12)


def _rows(
    measure: Callable[[str, int], Figures], unit: str, kept: dict[str, list[Figures]]
) -> Iterator[Sequence[str]]:
    for name in (name for name in WORKS if WORK.value in name):
        kept[name] = usual, large = [measure(name, scale) for scale in _SCALES]
        if len(kept) == 1:
            yield "Work", unit, *usual
        yield name, "usual", *(f"{x:,.1f}" for x in usual.values())
        yield "", "ten times", *(f"{x:,.0f} ({x / usual[k]:.1f}x)" for k, x in large.items())


def _draw(times: Mapping[str, Sequence[Figures]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.3 + 0.75 * len(times)), layout="constrained")
    panels = figure.subplots(1, len(_SCALES), sharey=True)
    for column, (panel, title) in enumerate(zip(panels, ("Usual size", "Ten times"), strict=True)):
        rows = [figures[column] for figures in times.values()]
        for place, side in enumerate(rows[0]):
            heights = [row + (place - 2.5) / 7 for row in range(len(rows))]
            values = [row[side] for row in rows]
            bars = panel.barh(heights, values, 1 / 7, color=_COLOURS[side], label=side)
            panel.bar_label(bars, [f" {value:,.1f}" for value in values], fontsize=7)
        panel.set(title=title, xscale="log", xlabel="ms, forward and backward: shorter is better")
        panel.margins(x=0.12, y=0.01)
    panels[0].set_yticks(range(len(times)), [name.replace(", ", "\n") for name in times])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.savefig(PLOT.value, dpi=110)


def main() -> None:
    for report in REPORTS.value:
        kept: dict[str, list[Figures]] = {}
        timing.print_table(_rows(*_REPORTS[report], kept))
        if report == "time":
            _draw(kept)


if __name__ == "__main__":
    timing.run(main)
