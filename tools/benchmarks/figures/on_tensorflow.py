"""The tables of the benchmarks that run on TensorFlow alone."""

from collections.abc import Iterator
from typing import Any

from benchmarks.figures.results import Results, saved, table, times
from benchmarks.records import number

_MODES = ("Graph", "XLA")
_SIDES = ("PyTorch", "Keras, Graph", "Keras, XLA", "Ours, Graph", "Ours, XLA")
_LAYERS = {
    "layer_norm": "`LayerNorm`",
    "group_norm": "Group norm",
    "logistic_loss": "Logistic loss",
    "convolution": "Convolution",
}
_IN_THE_OVERVIEW = {
    "32x256x768",
    "64x32x32x64",
    "64x32x32x64, 8 groups",
    "8x128x128x32, instance",
    "pixelcnn++",
    "2-D, 4 groups, 16x32x32x64",
}


def _overview(found: Results, unit: str, sides: tuple[str, ...]) -> str:
    def rows() -> Iterator[list[Any]]:
        pairs = (found.rows("overview", unit=unit, **{"batch times": n}) for n in (1, 10))
        for usual, large in zip(*pairs, strict=True):
            yield [usual["work"], "usual", *(usual[side] for side in sides)]
            growths = (f"{number(large[s])} ({times(large[s] / usual[s])})" for s in sides)
            yield ["", "ten times", *growths]

    return table(["Work", unit, *sides], rows())


def overview_time(found: Results) -> str:
    return _overview(found, "ms", ("Floor", *_SIDES))


def overview_memory(found: Results) -> str:
    return _overview(found, "MiB", _SIDES)


def layers(found: Results) -> str:
    def cell(run: str, case: str, mode: str) -> str:
        row = found.row(run, case=case, mode=mode)
        return f"{number(row['ours, ms'])} ms, {times(row['speed'])}"

    rows = (
        [title, case, *(cell(run, case, mode) for mode in _MODES)]
        for run, title in _LAYERS.items()
        for case in found.distinct(run, "case")
        if case not in _IN_THE_OVERVIEW
    )
    return table(["Work", "Case", *_MODES], rows)


def gradient_monitor(found: Results) -> str:
    rows = (
        [
            *(row[column] for column in ("model", "mode", "plain step, ms")),
            f"{row['monitored'] - 1:+.1%}",
            times(row["logged"]),
            f"{row['epoch'] - 1:+.1%}",
        ]
        for row in found.rows("gradient_monitor")
    )
    columns = "Model", "Mode", "Plain step, ms", "Monitored", "Logged", "Epoch of 400 steps"
    return table(columns, rows)


def dropout(found: Results) -> str:
    def cells(variant: str) -> Iterator[Any]:
        errors = []
        for mode in _MODES:
            plain, _ = found.rows("dropout", variant="Plain", mode=mode)
            memory, timing = found.rows("dropout", variant=variant, mode=mode)
            errors.append(memory["error"])
            yield f"{number(memory['peak'])} MiB, {saved(plain['peak'] / memory['peak'])}"
            yield times(timing["speed"])
        yield max(errors)

    rows = ([variant, *cells(variant)] for variant in found.distinct("dropout", "variant"))
    return table(["Variant", "Peak, graph", "Speed", "Peak, XLA", "Speed", "Error"], rows)


def models(found: Results) -> str:
    titles = {
        "resnet50": "ResNet50, 16x224x224x3",
        "transformer": "Transformer, 12 blocks of width 128, 8x256 tokens",
    }
    readings = {title: found.rows("models", work=work) for work, title in titles.items()}
    rows = (
        [title, *(row["activations"] for row in each), max(row["error"] for row in each)]
        for title, each in readings.items()
    )
    return table(["Activations, MiB", "Graph, plain", "Graph", "XLA, plain", "XLA", "Error"], rows)


def precision(found: Results) -> str:
    rows = (row.values() for row in found.rows("precision"))
    return table(["Depth", "Policy", "Plain", "`ReversibleStack`"], rows)


TABLES = (overview_time, overview_memory, layers, gradient_monitor, dropout, models, precision)
