"""Specs of the callbacks."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from layers_specs import spec

_BAD_FREQUENCIES = ("0", "1.5", "'batch'", "True")


@spec(
    utility=True,
    raises={
        "not a path": ["GradientMonitor(None)", "GradientMonitor('')"],
        "is neither": [f"GradientMonitor('logs', update_freq={f})" for f in _BAD_FREQUENCIES],
    },
)
@dataclasses.dataclass
class GradientMonitor:
    """A callback that writes the gradients of a stock `fit` to TensorBoard.

    For each variable it writes the histogram `gradients/NAME` and the scalar `gradient_norm/NAME`,
    where `NAME` is the variable's path. `global_gradient_norm` is the norm of them all. They are
    the gradients that the real training step gives `model.optimizer`, with XLA on or off: without
    loss scaling, before clipping and accumulation, and summed over replicas. A sparse gradient
    counts as the dense one. A histogram holds the finite entries, and the norms show any others.

    A step in which the loss scale overflows, as the first ones may in `mixed_float16`, shows the
    infinite gradients for which the optimizer skips it. The step is traced anew, so call `compile`
    again after freezing a layer, as Keras asks.

    `fit` never writes a step twice. If `log_dir` already reaches that step, as after an earlier
    `fit` or a return to a checkpoint, the numbering moves on past what is there.

    It changes no training result, and leaves the model as it found it, even after an error. It
    holds one copy of the gradients on each device. It needs the extra `tensorboard`, and without
    it the constructor raises `ImportError`. A `fit` takes one monitor. Of several workers, only the
    chief writes.

    Args:
        log_dir: The directory for the event files.
        update_freq: `"epoch"` logs the first step of each epoch, under the epoch's index, from 0.
            A number logs every so many steps, under the count of steps, which starts from the
            optimizer's. With `steps_per_execution`, the last step of that execution stands in,
            and where an epoch's length is unknown its last execution counts as a whole one.

    Methods:
        log: `log(gradients, variables, step)` writes the same for a custom loop, whenever it is
            called: eagerly, or in a `tf.function` without XLA. It leaves out a gradient of `None`,
            and undoes no loss scaling. It sums over replicas inside `strategy.run`, and inside
            `strategy.scope()` when given what that returned.

    Raises:
        ValueError: If `log_dir` is not a path.
        ValueError: If `update_freq` is neither `"epoch"` nor a positive whole number.
    """

    log_dir: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    update_freq: int | str = "epoch"


_UNKNOWN_METRIC = """
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse", run_eagerly=True)
model.fit(np.ones((1, 1)), np.ones((1, 1)), verbose=0, callbacks=[TunerCallback(max, "{}")])
"""


@spec(
    utility=True,
    raises={
        "not callable": "TunerCallback('loss')",
        "is neither": [f"TunerCallback(max, 'loss', update_freq={f})" for f in _BAD_FREQUENCIES],
        "does not log": [
            *map(_UNKNOWN_METRIC.format, ("accuracy", "val_loss")),
            "TunerCallback(max, update_freq=10)",
            "TunerCallback(max, None)",
        ],
    },
)
@dataclasses.dataclass
class TunerCallback:
    """A callback that reports one metric to a hyperparameter tuner, and stops when told to.

    It calls `report(value, step)`, where `step` counts the epochs, or this `fit`'s steps, that are
    done. If that returns a true value, training ends there and `stopped` becomes true. What it
    raises passes through `fit`. A value that is not finite is reported as it is.

    Args:
        report: Any function of a float and an int.
        monitor: The metric's name, as `fit` logs it. Between steps that is its running value over
            the epoch. An epoch that `validation_freq` leaves without it is not reported.
        update_freq: `"epoch"`, or a number of steps.

    Raises:
        TypeError: If `report` is not callable.
        ValueError: If `update_freq` is neither `"epoch"` nor a positive whole number.
        ValueError: If `fit` does not log `monitor`, or not as often as asked.

    Examples:
        >>> TunerCallback(print, "loss", update_freq=100.0).update_freq
        100
    """

    report: Callable[[float, int], Any]
    monitor: str = "val_loss"
    _: dataclasses.KW_ONLY
    update_freq: int | str = "epoch"
