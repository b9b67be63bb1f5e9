"""The time and the memory of every side of one work, at one scale."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from benchmarks import resident, timing
from benchmarks.overview import remote
from benchmarks.overview.works import WORKS

Figures = dict[str, float]
FLOOR, PYTORCH = "Floor", "PyTorch"
_TURN = 3  # The first call of a turn meets the other framework's threads, which are still spinning.


def _steps(case: timing.Case) -> dict[str, Callable[[], Any]]:
    pairs = {mode: timing.agreeing_steps(case, jit) for mode, jit in timing.MODES.items()}
    sides = (("Keras", 1), ("Ours", 0))
    return {f"{side}, {mode}": pair[i] for side, i in sides for mode, pair in pairs.items()}


def _floor(case: timing.Case) -> Callable[[], Any]:
    """Moves as many bytes as a step must read and write, and allocates nothing."""
    step, arguments = timing.training_step(case.ours, case.inputs)
    size = sum(x.numpy().nbytes for x in (*arguments, *step(*arguments)))
    addend = tf.ones(size // (3 * 4))  # A sum in place reads two floats and writes one.
    total = tf.Variable(tf.zeros_like(addend))
    return lambda: total.assign_add(addend, read_value=False)


@contextlib.contextmanager
def _pytorch(name: str, case: timing.Case, *, for_memory: bool) -> Iterator[Any]:
    """Yields a function that calls one of `pytorch`'s by name, or `None` without PyTorch."""
    step, arguments = timing.training_step(case.ours, case.inputs)
    if not importlib.util.find_spec("torch") or "CPU" not in arguments[0].device:
        yield None
        return
    arrays = [x.numpy() for x in (*arguments, *getattr(case.ours, "trainable_variables", []))]
    with resident.new_process(for_memory=for_memory) as call:
        theirs = call(remote.call, "prepare", WORKS[name].pytorch, arrays)
        timing.check_agreement(case, step(*arguments), theirs)
        del theirs, arrays, arguments
        yield lambda function: call(remote.call, function)


def milliseconds(name: str, scale: int) -> Figures:
    case = WORKS[name].case(scale)
    with _pytorch(name, case, for_memory=False) as call:
        steps = {FLOOR: _floor(case), **({PYTORCH: lambda: call("step")} if call else {})}
        steps |= _steps(case)
        # What it costs to reach PyTorch's process is not PyTorch's time.
        *seconds, errand = timing.median_seconds(
            [*steps.values(), lambda: call and call("rest")], timing.ROUNDS.value, turn=_TURN
        )
    pairs = zip(steps, seconds, strict=True)
    return {side: 1e3 * (taken - errand * (side == PYTORCH)) for side, taken in pairs}


def mebibytes(name: str, scale: int) -> Figures:
    with _pytorch(name, WORKS[name].case(scale), for_memory=True) as call:
        theirs = {PYTORCH: call("peak_mib")} if call else {}
    return {**theirs, **timing.where_memory_shows(_peaks, name, scale)}


def _peaks(device: str, name: str, scale: int) -> Figures:
    keras.utils.set_random_seed(0)
    steps = _steps(WORKS[name].case(scale))
    return {side: timing.peak_mib(step, device) for side, step in steps.items()}
