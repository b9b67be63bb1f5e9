"""Measures the memory family on TensorFlow. Peaks and activations are in MiB."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import keras
from absl import flags

from benchmarks import records, timing
from benchmarks.memory import measuring, workloads

_SUITES: dict[str, Callable[[], workloads.Workload]] = {
    "mlp": workloads.mlp,
    "reversible": functools.partial(workloads.reversible, 32),
    "transformer": workloads.transformer,
    "resnet50": workloads.resnet,
}
_REPORTS = ["memory", "time", "precision", "depth"]
_DEPTHS = (4, 8, 16, 32)

SUITES = flags.DEFINE_multi_enum("suite", list(_SUITES), list(_SUITES), "The work to measure.")
REPORTS = flags.DEFINE_multi_enum("report", _REPORTS, _REPORTS, "What to report.")
MODES = flags.DEFINE_multi_enum("mode", list(timing.MODES), list(timing.MODES), "How to run it.")
VARIANTS = flags.DEFINE_multi_string("variant", None, "Only these rows; name the peer first.")
flags.FLAGS.set_default("rounds", 5)


def _memory() -> Iterator[records.Row]:
    for suite, mode in itertools.product(SUITES.value, MODES.value):
        readings = measuring.read(
            _SUITES[suite], jit_compile=timing.MODES[mode], names=VARIANTS.value
        )
        for name, reading in readings.items():
            yield {"work": suite, "mode": mode, "variant": name, **dataclasses.asdict(reading)}


def _time() -> Iterator[records.Row]:
    for suite in SUITES.value:
        workload = _SUITES[suite]()
        for mode in MODES.value:
            names = VARIANTS.value or list(workload.variants)
            steps = [workload.step(name, jit_compile=timing.MODES[mode]) for name in names]
            times = timing.median_seconds(steps, timing.ROUNDS.value, warm_up=1)
            for name, seconds in zip(names, times, strict=True):
                figures = {"seconds": seconds, "speed": times[0] / seconds}
                yield {"work": suite, "mode": mode, "variant": name, **figures}


def _precision() -> Iterator[records.Row]:
    """Holds the reversible stack's gradients, and the plain formula's, to plain float32 ones."""
    for depth in (8, 80):
        exact, start = None, None
        for policy in ("float32", "mixed_float16", "mixed_bfloat16"):
            keras.config.set_dtype_policy(policy)
            workload = workloads.reversible(depth, tokens=64, rate=0.0)
            start = start or [variable.numpy() for variable in workload.variables]
            for variable, value in zip(workload.variables, start, strict=True):
                variable.assign(value)
            found = {
                name: measuring.flat_gradients(workload, workload.step(name, jit_compile=False))
                for name in workload.variants
            }
            exact = found["Plain"] if exact is None else exact
            errors = {name: measuring.relative_error(x, exact) for name, x in found.items()}
            yield {"depth": depth, "policy": policy, **errors}
    keras.config.set_dtype_policy("float32")


def _depth() -> Iterator[records.Row]:
    drawn: dict[Callable[[int], workloads.Workload], list[str]] = {
        workloads.mlp: ["Plain", "keras.remat", "Recompute", "RecomputeStack"],
        workloads.reversible: ["ReversibleStack"],
    }
    for mode, (make, names), depth in itertools.product(MODES.value, drawn.items(), _DEPTHS):
        sized = functools.partial(make, depth)
        readings = measuring.read(sized, jit_compile=timing.MODES[mode], names=names)
        for name, found in readings.items():
            yield {"mode": mode, "variant": name, "depth": depth, "activations": found.activations}


def _rows() -> Iterator[records.Row]:
    for name, rows in zip(_REPORTS, (_memory, _time, _precision, _depth), strict=True):
        if name in REPORTS.value:
            yield from rows()


if __name__ == "__main__":
    timing.run(_rows)
