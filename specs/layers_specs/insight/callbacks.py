"""Specs of the callbacks."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from layers_specs import Kit, spec

_BAD_FREQUENCIES = (0, 1.5, "batch", True)


@spec(
    utility=True,
    raises={
        "not a path": [{"log_dir": None}, {"log_dir": ""}],
        "is neither": [{"log_dir": "logs", "update_freq": bad} for bad in _BAD_FREQUENCIES],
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
            called: eagerly, or in a traced function without XLA. It leaves out a gradient of
            `None`, and undoes no loss scaling. It sums over replicas inside `strategy.run`, and
            inside `strategy.scope()` when given what that returned.

    Raises:
        ValueError: If `log_dir` is not a path.
        ValueError: If `update_freq` is neither `"epoch"` nor a positive whole number.
    """

    log_dir: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    update_freq: int | str = "epoch"


def _fit_monitoring(monitor: str) -> Callable[..., None]:
    def trigger(TunerCallback: Any, kit: Kit) -> None:
        model, ones = kit.sequential(kit.layers.Dense(1)), np.ones((1, 1))
        model.compile("sgd", "mse", run_eagerly=True)
        model.fit(ones, ones, verbose=0, callbacks=[TunerCallback(max, monitor)])

    return trigger


@spec(
    utility=True,
    raises={
        "not callable": {"report": "loss"},
        "is neither": [
            {"report": max, "monitor": "loss", "update_freq": bad} for bad in _BAD_FREQUENCIES
        ],
        "does not log": [
            _fit_monitoring("accuracy"),
            _fit_monitoring("val_loss"),
            {"report": max, "update_freq": 10},
            {"report": max, "monitor": None},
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
