"""The tables that have a column for each backend."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.figures.results import Results, saved, table, times
from benchmarks.records import number

_TITLES = {"graph": "TensorFlow", "xla": "TensorFlow, XLA", "jax": "JAX", "torch": "PyTorch"}
_BACKENDS = ("graph", "jax", "torch")
_SAME = "The same"


@dataclasses.dataclass(frozen=True)
class Mode:
    """All the runs in one of `_TITLES`."""

    found: Results
    name: str

    def of(self, work: str, column: str, variant: str = "ours") -> Any:
        runs = (run for run in self.found.runs if run.endswith(f"/{self.name}"))
        (row,) = (row for run in runs for row in self.found.rows(run, work=work, variant=variant))
        return row[column]


Cell = Callable[[Mode], str]


def _table(
    found: Results, work: str, modes: Sequence[str], lines: Iterable[tuple[str, str, Cell]]
) -> str:
    rows = ([*words, *(cell(Mode(found, name)) for name in modes)] for *words, cell in lines)
    return table([work, "Against", *(_TITLES[name] for name in modes)], rows)


def _speed(work: str) -> Cell:
    return lambda mode: times(mode.of(work, "speed"))


def _less(work: str, variant: str = "ours") -> Cell:
    return lambda mode: saved(mode.of(work, "less memory", variant))


def _saving(work: str, variant: str = "ours") -> Cell:
    return lambda m: f"{_less(work, variant)(m)}, at {times(m.of(work, 'speed', variant))}"


def _growth(long: str, short: str, column: str) -> Cell:
    return lambda mode: times(mode.of(long, column) / mode.of(short, column))


def _norm(work: str) -> Cell:
    def cell(mode: Mode) -> str:
        peers = "Keras", "Flax" if mode.name == "jax" else "torch.nn"
        return times(min(mode.of(work, "ms", peer) for peer in peers) / mode.of(work, "ms"))

    return cell


def _beside(work: str, column: str, peer: str) -> Cell:
    def cell(mode: Mode) -> str:
        ours, theirs = (mode.of(work, column, side) for side in (f"our_{work}", peer))
        return f"{times(ours / theirs)}: {number(ours)} against {number(theirs)}"

    return cell


def backends(found: Results) -> str:
    lines = [
        ("`LayerNorm`", "The faster of Keras's and Flax's, or `torch.nn`'s", _norm("layer_norm")),
        ("`RMSNorm`", _SAME, _norm("rms_norm")),
        ("`GroupNorm`", _SAME, _norm("group_norm")),
        ("The logistic loss", "PixelCNN++'s formula", _speed("logistic_loss")),
    ]
    return _table(found, "Speed", ["jax", "torch"], lines)


def memory(found: Results) -> str:
    lines = [
        ("`Recompute` on 32 blocks", "The plain model", _saving("blocks", "Recompute")),
        ("`RecomputeStack`", _SAME, _saving("blocks", "RecomputeStack")),
        ("The framework's own checkpoint", _SAME, _saving("blocks", "own checkpoint")),
        ("`ReversibleStack`, 32 pairs", _SAME, _saving("reversible", "ReversibleStack")),
        ("`chunked_cross_entropy`", "Keras's loss", _saving("chunked_loss")),
        ("`CrossEntropyHead`'s mean", _SAME, _saving("chunked_loss", "head")),
    ]
    return _table(found, "Memory, at what speed", list(_TITLES), lines)


def attention(found: Results) -> str:
    def size(mode: Mode) -> str:
        return f"{number(mode.of('attention', 'MiB'))} MiB, {_less('attention')(mode)}"

    def compiling(mode: Mode) -> str:
        seconds = [mode.of(work, "compiling, s") for work in ("long_attention", "attention")]
        return "" if None in seconds else "{} s, against {}".format(*map(number, seconds))

    causal, short = "Causal attention, 4,096 positions, 8 heads of 64: speed", "Itself at 4,096"
    lines = [
        (causal, "Keras's; on PyTorch, its fused op", _speed("attention")),
        ("Its memory", _SAME, size),
        ("At 40,960 positions: memory", short, _growth("long_attention", "attention", "MiB")),
        ("Its tracing and compiling", _SAME, compiling),
        ("With a window of 512 there: time", _SAME, _growth("long_window", "window", "ms")),
        ("Its memory", _SAME, _growth("long_window", "window", "MiB")),
        ("16 experts, top 2: speed", "Running them all", _speed("experts")),
    ]
    return _table(found, "Forward and backward", list(_TITLES), lines)


def language_model(found: Results) -> str:
    size, time = (_beside("training", c, "checkpointed_transformers") for c in ("MiB", "seconds"))
    rate, limit = (
        _beside("decoding", "tokens a second", peer)
        for peer in ("transformers_decoding", "reading_the_weights")
    )
    lines = [
        ("A training step on 2,048 tokens: MiB", "Transformers with checkpointing", size),
        ("Its seconds", _SAME, time),
        ("Greedy decoding of 32 tokens: tokens a second", "Transformers", rate),
        (_SAME, "Reading the weights once a token", limit),
    ]
    return _table(found, "SmolLM2-135M", _BACKENDS, lines)


def keras_hub(found: Results) -> str:
    def figures(run: str, column: str) -> list[float]:
        return [row[column] for row in reversed(found.rows(run))]

    decoding = "Greedy decoding at SmolLM2's sizes, on JAX: tokens a second"
    step = "`low_memory_trainer` on distilgpt2, 2 rows of 512 tokens, on TensorFlow: MiB"
    rows = [
        [decoding, *figures("hub_decoding/jax", "tokens a second")],
        [step, *figures("hub_training/graph", "MiB")],
        ["Its seconds", *figures("hub_training/graph", "seconds")],
    ]
    return table(["Work", "Ours", "KerasHub alone"], rows)


def headlines(found: Results) -> str:
    def layer_norm(mode: Mode) -> str:
        if mode.name != "graph":
            return _norm("layer_norm")(mode)
        row = found.rows("overview", unit="ms")[0]
        keras, torch = (times(row[s] / row["Ours, Graph"]) for s in ("Keras, Graph", "PyTorch"))
        return f"{keras}; {torch} PyTorch's"

    def decoding(mode: Mode) -> str:
        sides = "our_decoding", "transformers_decoding"
        ours, theirs = (mode.of("decoding", "tokens a second", side) for side in sides)
        return times(ours / theirs)

    stack, causal = _saving("blocks", "RecomputeStack"), _saving("attention")
    lines = [
        ("`RecomputeStack` of 32 blocks: memory, at what speed", "The plain model", stack),
        ("`chunked_cross_entropy`: the same", "Keras's loss", _saving("chunked_loss")),
        ("Causal attention: the same", "Keras's; on PyTorch, its fused op", causal),
        ("16 experts, top 2: speed", "Running them all", _speed("experts")),
        ("`LayerNorm`: speed", "The faster of Keras's and the framework's", layer_norm),
        ("Decoding SmolLM2: speed", "Transformers", decoding),
    ]
    return _table(found, "Work", _BACKENDS, lines)


TABLES = (backends, memory, attention, language_model, keras_hub, headlines)
