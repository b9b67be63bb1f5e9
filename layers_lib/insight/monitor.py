"""Logs the gradients of training to TensorBoard."""

import collections
import functools
import os
from collections.abc import Sequence
from typing import Any

import keras

from layers_lib._backends import backend
from layers_lib.insight import _frequency
from layers_lib.insight._events import GradientWriter


class GradientMonitor(keras.callbacks.Callback):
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

    def __init__(
        self, log_dir: str | os.PathLike[str], *, update_freq: int | str = "epoch"
    ) -> None:
        super().__init__()
        if not isinstance(log_dir, str | os.PathLike) or not os.fspath(log_dir):
            raise ValueError(f"`log_dir` must be a directory's path. Received: log_dir={log_dir!r}")
        self.log_dir = os.path.expanduser(log_dir)
        self.update_freq = _frequency.checked(update_freq)
        self._writer = GradientWriter(self.log_dir)
        self._capture: Any = None
        self._epoch = self._steps = self._shift = 0
        self._last_written = -1

    def log(self, gradients: Sequence[Any], variables: Sequence[Any], step: Any) -> None:
        """Writes the gradients of a custom loop's `step`. The class's docstring has the details."""
        gradients, variables = list(gradients), list(variables)
        if len(gradients) != len(variables):
            raise ValueError(
                "`gradients` must have an entry for each of `variables`. Received: "
                f"{len(gradients)} gradients and {len(variables)} variables"
            )
        named = zip(_names(variables), gradients, strict=True)
        summed = {name: backend.monitoring.summed(g) for name, g in named if g is not None}
        write = functools.partial(self._writer.write, list(summed))
        backend.monitoring.on_the_chief(write, [step, *summed.values()])

    def on_train_begin(self, logs: Any = None) -> None:
        self._writer.open()  # A bad directory fails before any training.
        self._last_written, self._shift = self._writer.last_step(), 0
        # Another `fit` reuses the trace, unless the model was compiled again.
        if self._capture is None or self._capture.stock_function is not self.model.train_function:
            self._capture = backend.monitoring.Capture(self.model)
        optimizer = self.model.optimizer
        accumulated = getattr(optimizer, "inner_optimizer", optimizer).gradient_accumulation_steps
        self._steps = int(optimizer.iterations.numpy()) * (accumulated or 1)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        model, capture = self.model, self._capture
        if getattr(model.train_function, "monitor", self) is not self:
            model.train_function = capture.stock_function
            raise ValueError("Give `fit` one `GradientMonitor`, not several.")
        count = _frequency.last_batch(self, batch + model.steps_per_execution - 1) - batch + 1
        after = self._steps + count
        by_epoch = self.update_freq == "epoch"
        is_due = _frequency.passes_a_multiple(self._steps, after, self.update_freq)
        is_due |= by_epoch and batch == 0

        def this_step_only(*arguments: Any) -> Any:
            model.train_function = capture.stock_function  # So even an error leaves no trace.
            step_logs = capture.run(*arguments, keep=is_due)
            self._steps = after
            if is_due:
                self._log_kept(capture, self._epoch if by_epoch else after)
            return step_logs

        this_step_only.monitor = self  # type: ignore[attr-defined]
        model.train_function = this_step_only

    def _log_kept(self, capture: Any, step: int) -> None:
        gradients, variables = capture.kept()
        if not variables:
            raise ValueError(
                "`GradientMonitor` saw no gradients, since this model's `train_step` gives none to "
                "`model.optimizer`. Call the monitor's `log` with them instead."
            )
        if capture.logs_here:
            self.log(gradients, variables, self._unused(step))

    def _unused(self, step: int) -> int:
        """Shifts `step`, and the rest of this `fit`, by whole periods past those written."""
        period = self.update_freq if isinstance(self.update_freq, int) else 1
        if (overlap := self._last_written - step - self._shift) >= 0:
            self._shift += (overlap // period + 1) * period
        self._last_written = step + self._shift
        return self._last_written


def _names(variables: Sequence[Any]) -> list[str]:
    """Each variable's path. One that an earlier variable has too gets a number."""
    uses: collections.Counter[str] = collections.Counter()
    names = []
    for variable in variables:
        name = getattr(variable, "path", None) or variable.name.removesuffix(":0")
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}/{uses[name]}")
    return names
