"""The spec of the callback that reports to a tuner."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from layers_specs import Kit, spec
from layers_specs.insight._shared import BAD_FREQUENCIES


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
            {"report": max, "monitor": "loss", "update_freq": bad} for bad in BAD_FREQUENCIES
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
