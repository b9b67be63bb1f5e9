"""Prints the tables of docs/memory.md and draws its plot: `python -m benchmarks.memory`."""

import functools
from collections.abc import Callable, Iterator, Sequence

import keras
from absl import flags

from benchmarks import timing
from benchmarks.memory import measuring, workloads

_SUITES: dict[str, Callable[[], workloads.Workload]] = {
    "mlp": workloads.mlp,
    "mlp_without_dropout": functools.partial(workloads.mlp, rate=0.0),
    "reversible_8": functools.partial(workloads.reversible, 8),
    "reversible_80": functools.partial(workloads.reversible, 80),
    "cross_entropy": functools.partial(workloads.cross_entropy, 0.0),
    "smoothed_cross_entropy": functools.partial(workloads.cross_entropy, 0.1),
    "transformer": workloads.transformer,
    "resnet50": workloads.resnet,
}
_REPORTS = ["memory", "time", "precision", "depth"]
_DEPTHS = (4, 8, 16, 32)

SUITES = flags.DEFINE_multi_enum("suite", list(_SUITES), list(_SUITES), "The work to measure.")
REPORTS = flags.DEFINE_multi_enum("report", _REPORTS, _REPORTS, "What to report.")
MODES = flags.DEFINE_multi_enum("mode", list(timing.MODES), list(timing.MODES), "How to run it.")
VARIANTS = flags.DEFINE_multi_string("variant", None, "Only these rows; name the peer first.")
PLOT = flags.DEFINE_string("plot", "memory_by_depth.png", "Where the depth report draws its plot.")
flags.FLAGS.set_default("rounds", 5)


def report_memory() -> Iterator[Sequence[object]]:
    yield ("Work", "Mode", "Variant", "Peak MiB", "Less", "Activation MiB", "Less", "Error")
    for suite in SUITES.value:
        for mode in MODES.value:
            readings = measuring.read(
                _SUITES[suite], jit_compile=timing.MODES[mode], names=VARIANTS.value
            )
            plain = next(iter(readings.values()))
            for name, r in readings.items():
                peak = f"{r.peak:.0f} | {plain.peak / r.peak:.1f}x"
                activations = f"{r.activations:.1f} | {plain.activations / r.activations:.1f}x"
                yield (suite, mode, name, peak, activations, f"{r.error:.0e}")


def report_time() -> Iterator[Sequence[object]]:
    yield ("Work", "Mode", "Variant", "Seconds", "Against the first")
    for suite in SUITES.value:
        workload = _SUITES[suite]()
        for mode in MODES.value:
            names = VARIANTS.value or list(workload.variants)
            steps = [workload.step(name, jit_compile=timing.MODES[mode]) for name in names]
            times = timing.median_seconds(steps, timing.ROUNDS.value)
            for name, seconds in zip(names, times, strict=True):
                yield (suite, mode, name, f"{seconds:.2f}", f"{seconds / times[0]:.2f}x")


def report_precision() -> Iterator[Sequence[object]]:
    """Holds the reversible stack's gradients, and the plain formula's, to plain float32 ones."""
    yield ("Depth", "Policy", "Plain", "ReversibleStack")
    for depth in (8, 80):
        exact, start = None, None
        for policy in ("float32", "mixed_float16", "mixed_bfloat16"):
            keras.config.set_dtype_policy(policy)
            workload = workloads.reversible(depth, tokens=64, rate=0.0)
            start = start or [variable.numpy() for variable in workload.variables]
            for variable, value in zip(workload.variables, start, strict=True):
                variable.assign(value)
            found = [
                measuring.flat_gradients(workload, workload.step(name, jit_compile=False))
                for name in workload.variants
            ]
            exact = found[0] if exact is None else exact
            yield (depth, policy, *(f"{measuring.relative_error(x, exact):.0e}" for x in found))
    keras.config.set_dtype_policy("float32")


def report_depth() -> Iterator[Sequence[object]]:
    from matplotlib.figure import Figure

    drawn: dict[Callable[[int], workloads.Workload], list[str]] = {
        workloads.mlp: ["Plain", "keras.remat", "Recompute", "RecomputeStack"],
        workloads.reversible: ["ReversibleStack"],
    }
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(MODES.value), sharey=True, squeeze=False)[0]
    yield ("Mode", "Activation MiB at depth", *map(str, _DEPTHS))
    for mode, panel in zip(MODES.value, panels, strict=True):
        for make, names in drawn.items():
            readings = [
                measuring.read(
                    functools.partial(make, depth), jit_compile=timing.MODES[mode], names=names
                )
                for depth in _DEPTHS
            ]
            for name in names:
                sizes = [reading[name].activations for reading in readings]
                yield (mode, name, *(f"{size:.0f}" for size in sizes))
                panel.plot(_DEPTHS, sizes, "x--" if name == "keras.remat" else "o-", label=name)
        panel.set(title=mode, xlabel="Blocks", xscale="log", yscale="log")
        panel.set_xticks(_DEPTHS, map(str, _DEPTHS))
        panel.yaxis.set_major_formatter("{x:.0f}")
        panel.minorticks_off()
        panel.set_yticks([10, 30, 100, 300, 1000])
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Activation memory (MiB)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(PLOT.value, dpi=110)


def main() -> None:
    reports = [report_memory, report_time, report_precision, report_depth]
    for name, report in zip(_REPORTS, reports, strict=True):
        if name in REPORTS.value:
            timing.print_table(report())


if __name__ == "__main__":
    timing.run(main)
