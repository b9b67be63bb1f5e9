"""Times a forward plus backward pass against a peer's, on TensorFlow."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

from benchmarks import records, resident
from layers_conform.errors import UsageError
from layers_conform.frameworks.tensorflow.environment import existing_device

ROUNDS = flags.DEFINE_integer("rounds", 30, "Timed calls of each side.", lower_bound=1)
DEVICE = flags.DEFINE_string("device", "CPU:0", "Where to run, such as GPU:0.")

MODES = {"Graph": False, "XLA": True}
_WARM_UP_CALLS = 3  # Compilation falls within them.
_TF32_TOLERANCE = 1e-2


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of a benchmark.

    Attributes:
        name: The row's label.
        ours: A layer, model or function, called as `ours(*inputs)`, that returns one tensor.
            Gradients are taken for its `trainable_variables`, if it has any, and for the inputs
            that are floats.
        peer: The same computation from elsewhere, with equal weights in the same order.
        inputs: The arguments of both.
        tolerance: The most that the two sides' outputs and gradients may differ, as a fraction
            of each one's norm.
        unknown_axes: Axes of the inputs whose size the traced function does not know.
    """

    name: str
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    inputs: Sequence[Any]
    tolerance: float = 1e-4
    unknown_axes: Sequence[int] = ()

    def with_sizes_unknown(self) -> "Case":
        return dataclasses.replace(self, name=f"{self.name}, sizes unknown", unknown_axes=(0, 1))


def training_step(
    forward: Callable[..., Any], inputs: Sequence[Any]
) -> tuple[Callable[..., list[Any]], list[Any]]:
    """Returns a function that gives the output and gradients of `forward`, and its arguments."""
    tensors = [tf.identity(x) for x in inputs]
    output = forward(*tensors)
    # An argument, and random: a compiler would fold a constant into the backward pass.
    cotangent = tf.random.stateless_normal(output.shape, seed=[0, 0], dtype=output.dtype)
    weights = list(getattr(forward, "trainable_variables", []))

    def step(cotangent: Any, *tensors: Any) -> list[Any]:
        floats = [x for x in tensors if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            output = forward(*tensors)
        return [output, *tape.gradient(output, floats + weights, cotangent)]

    return step, [cotangent, *tensors]


def forward_and_backward(
    forward: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    jit_compile: bool,
    unknown_axes: Sequence[int] = (),
) -> Callable[[], list[Any]]:
    """Returns the training step of `forward(*inputs)`, traced."""

    def signature(x: Any) -> tf.TensorSpec:
        sizes = [None if axis in unknown_axes else size for axis, size in enumerate(x.shape)]
        return tf.TensorSpec(sizes, x.dtype)

    step, arguments = training_step(forward, inputs)
    function = tf.function(step, jit_compile=jit_compile)
    traced = function.get_concrete_function(*map(signature, arguments))
    return lambda: traced(*arguments)


def median_seconds(
    steps: Sequence[Callable[[], Any]], rounds: int, *, turn: int = 1, warm_up: int = _WARM_UP_CALLS
) -> list[float]:
    """Returns each step's median time. Turns of `turn` calls make drift affect all alike."""
    times: list[list[float]] = [[] for _ in steps]
    while len(times[0]) < warm_up + rounds:
        for step, taken in zip(steps, times, strict=True):
            for _ in range(turn):
                start = time.perf_counter()
                step()
                tf.test.experimental.sync_devices()
                taken.append(time.perf_counter() - start)
    return [statistics.median(taken[warm_up:]) for taken in times]


def check_agreement(case: Case, ours: Sequence[Any], peer: Sequence[Any]) -> None:
    """Raises `ValueError` unless both sides gave the same output and gradients."""
    # A GPU's matrix products keep 10 bits by default, and that default is what is timed.
    tolerance = max(case.tolerance, _TF32_TOLERANCE * ("GPU" in ours[0].device))
    for index, (mine, theirs) in enumerate(zip(ours, peer, strict=True)):
        mine, theirs = (np.asarray(x, np.float64).ravel() for x in (mine, theirs))
        difference, size = np.linalg.norm(mine - theirs), np.linalg.norm(theirs)
        if not difference <= tolerance * size:
            what = f"gradient {index}" if index else "the output"
            raise ValueError(
                f"{case.name}: the two sides differ in {what}, by {difference:.3g} in a norm of "
                f"{size:.3g}. Their times cannot be compared."
            )


def compare(cases: Iterable[Case]) -> Iterator[records.Row]:
    """Yields a row for each case and mode."""
    for case in cases:
        for mode, jit_compile in MODES.items():
            ours, theirs = median_seconds(agreeing_steps(case, jit_compile), ROUNDS.value)
            times = {"peer, ms": 1e3 * theirs, "ours, ms": 1e3 * ours, "speed": theirs / ours}
            yield {"case": case.name, "mode": mode, **times}


def agreeing_steps(case: Case, jit_compile: bool) -> list[Callable[[], list[Any]]]:
    """Returns our step and the peer's, once sure that they compute the same."""
    steps = [
        forward_and_backward(
            side, case.inputs, jit_compile=jit_compile, unknown_axes=case.unknown_axes
        )
        for side in (case.ours, case.peer)
    ]
    check_agreement(case, *(step() for step in steps))
    return steps


def on_device() -> contextlib.AbstractContextManager[Any]:
    """Places what follows on `--device`, which must exist."""
    try:
        return tf.device(existing_device(DEVICE.value))
    except UsageError as error:
        raise app.UsageError(str(error)) from None


def run(rows: Callable[[], Iterable[records.Row]]) -> None:
    """Parses the flags, and reports a benchmark's rows, measured on the device."""

    def placed(argv: Sequence[str]) -> None:
        if len(argv) > 1:
            raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
        keras.utils.set_random_seed(0)
        with on_device():
            records.report(rows())

    app.run(placed)


def peak_mib(step: Callable[[], Any], device: str) -> float:
    """Returns the memory that a warm step adds: resident on a CPU, else by the allocator."""
    if device.startswith("CPU"):
        return resident.peak_mib(step)
    tf.config.experimental.reset_memory_stats(device)
    before = tf.config.experimental.get_memory_info(device)["current"]
    step()
    tf.test.experimental.sync_devices()
    return float(tf.config.experimental.get_memory_info(device)["peak"] - before) / 2**20


def where_memory_shows(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(device, *arguments)`. On a CPU that takes a process of its own."""
    device = existing_device(DEVICE.value)
    if not device.startswith("CPU"):
        return function(device, *arguments)
    with resident.new_process(for_memory=True) as call:
        return call(_on_the_cpu, function, *arguments)


def _on_the_cpu(function: Callable[..., Any], *arguments: Any) -> Any:
    tf.config.set_visible_devices([], "GPU")
    return function("CPU:0", *arguments)
