"""The examples' figures. matplotlib is optional: `_program.run` has checked that it is there."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from layers_lib.examples import _output
from layers_lib.examples._training import History


def curves(path: Path, history: History) -> None:
    """Draws each metric against the epoch, for training and validation."""
    from matplotlib.figure import Figure

    names = [name for name in history[0] if f"val_{name}" in history[0]]
    figure = Figure(figsize=(4.5 * len(names), 3.5), layout="constrained")
    epochs = range(1, len(history) + 1)
    for column, name in enumerate(names, start=1):
        axes = figure.add_subplot(1, len(names), column, xlabel="epoch", ylabel=name)
        for label, key in (("training", name), ("validation", f"val_{name}")):
            axes.plot(epochs, [row[key] for row in history], marker="o", label=label)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    with _output.atomically(path) as partial:
        figure.savefig(partial, dpi=120)


def memory_by_length(path: Path, peaks: Mapping[str, Sequence[Sequence[float]]]) -> None:
    """Draws a line of `(length, MiB)` points for each model."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="sequence length", ylabel="peak memory of a step (MiB)")
    for label, points in peaks.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.set(xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    with _output.atomically(path) as partial:
        figure.savefig(partial, dpi=120)
