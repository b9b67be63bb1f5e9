"""The spec of the callback that logs gradients."""

import dataclasses
import os

from layers_specs import spec
from layers_specs.insight._shared import BAD_FREQUENCIES


@spec(
    utility=True,
    raises={
        "not a path": [{"log_dir": None}, {"log_dir": ""}],
        "is neither": [{"log_dir": "logs", "update_freq": bad} for bad in BAD_FREQUENCIES],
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
