"""Reports to a hyperparameter tuner."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from layers_lib.insight import _frequency

Logs = Mapping[str, Any] | None


class TunerCallback(keras.callbacks.Callback):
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

    def __init__(
        self,
        report: Callable[[float, int], Any],
        monitor: str = "val_loss",
        *,
        update_freq: int | str = "epoch",
    ) -> None:
        super().__init__()
        if not callable(report):
            raise TypeError(
                f"`report` must be a function of a value and a step. Received: report={report!r}"
            )
        self.report, self.monitor = report, monitor
        self.update_freq = _frequency.checked(update_freq)
        self._is_validated = isinstance(monitor, str) and monitor.startswith("val_")
        if not isinstance(monitor, str) or (self._is_validated and self.update_freq != "epoch"):
            raise ValueError(
                "`monitor` must be a metric's name, and between steps one of training, such as "
                f"'loss'. Received: monitor={monitor!r}, update_freq={update_freq!r}"
            )
        self.on_train_begin()

    def on_train_begin(self, logs: Logs = None) -> None:
        self.stopped = False
        self._steps = self._steps_before_epoch = 0
        self._unvalidated_logs: Logs = None
        self._has_reported = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._steps_before_epoch = self._steps

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        before = self._steps
        self._steps = self._steps_before_epoch + _frequency.last_batch(self, batch) + 1
        if _frequency.passes_a_multiple(before, self._steps, self.update_freq):
            self._send(logs or {}, self._steps)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._is_validated and not any(name.startswith("val_") for name in logs or {}):
            self._unvalidated_logs = logs or {}  # With `validation_freq`, a later epoch has it.
        elif self.update_freq == "epoch":
            self._send(logs or {}, epoch + 1)

    def on_train_end(self, logs: Logs = None) -> None:
        # A run that another callback ended may not have reached its first validation.
        if self._unvalidated_logs is not None and not (
            self._has_reported or self.model.stop_training
        ):
            raise self._missing(self._unvalidated_logs)

    def _send(self, logs: Mapping[str, Any], step: int) -> None:
        if self.monitor not in logs or np.ndim(logs[self.monitor]):
            raise self._missing(logs)
        self._has_reported = True
        if self.report(float(logs[self.monitor]), step):
            self.stopped = self.model.stop_training = True

    def _missing(self, logs: Mapping[str, Any]) -> ValueError:
        scalars = [name for name, value in logs.items() if not np.ndim(value)]
        return ValueError(
            f"`monitor` must be one of the numbers that `fit` logs, {scalars}. For those that "
            f"start with 'val_', give `fit` validation data. Received: monitor={self.monitor!r}"
        )
