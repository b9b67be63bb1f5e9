"""The checks that refuse a block whose replay would not equal its first pass."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, Self

import tensorflow as tf

from layers_lib._backends.private_keras.calls import backing_variable
from layers_lib._backends.tensorflow import private
from layers_lib._backends.tensorflow.recomputation.activity import Activity, Closure
from layers_lib._core.replay import changed_between_passes, refusal
from layers_lib._core.tensors import passed


def _side_effects(op_types: Collection[str]) -> ValueError:
    """Returns the error for a block that runs stateful ops."""
    names = ", ".join(sorted(op_types))
    if any(word in names for word in ("Random", "Rng", "Normal", "Multinomial")):
        fix = "Draw from `keras.random` with a `keras.random.SeedGenerator`, not from `tf.random`."
    elif "Assign" in names or "Scatter" in names:
        fix = "Keep state in a `keras.Variable`, and assign it outside any inner `tf.function`."
    else:
        fix = "Move it out of the block."
    return refusal(f"runs the stateful op {names}", fix)


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a pass did, without its tensors.

    Attributes:
        variables: The `id` of each Keras variable that it used, and of each that it assigned.
        shapes: Those of its results.
        activations: As in `Outputs`.
        results: The digests of its results.
        computed: The digests of all its differentiable tensors, which a custom gradient may use.
    """

    variables: tuple[list[int], list[int]]
    shapes: list[tf.TensorShape]
    activations: list[str | None]
    results: list[int]
    computed: set[int]

    def is_repeated_by(self, later: Self) -> bool:
        """Whether `later` ran the same ops. Raises if it differs by more than a route could."""
        if later.variables != self.variables:
            raise changed_between_passes("read or assigned other variables")
        same_outputs = (later.activations, len(later.shapes)) == (
            self.activations,
            len(self.shapes),
        )
        if not (
            same_outputs and all(map(tf.TensorShape.is_compatible_with, self.shapes, later.shapes))
        ):
            raise changed_between_passes("returned other shapes")
        # A first call may do more, such as check its arguments.
        return later.results == self.results and later.computed <= self.computed


def check_repeatable(activity: Activity, assigned: Sequence[Any]) -> None:
    """Refuses a first pass that did what no replay can, given the Keras variables it assigned."""
    if activity.side_effects:
        raise _side_effects(activity.side_effects)
    handles = [c for c in activity.closures if c.tensor.dtype == tf.resource]
    for variable in assigned if handles else ():
        if any(c.origin is backing_variable(variable).handle for c in handles):
            raise refusal(
                f"assigns `{variable.path}` and also reads it inside a `tf.function`",
                "Remove the inner `tf.function`.",
            )
    # A constant that a tape follows is the unannounced read of a variable.
    values = (closure.value() for closure in handles if activity.constants)
    known = [(value.dtype, value.shape) for value in values]
    for constant in activity.constants:
        if private.is_recorded([constant]) and (constant.dtype, constant.shape) not in known:
            raise refusal(
                "reads a non-trainable `tf.Variable` that a tape watches",
                "Pass its value as an argument.",
            )


def nan_if_variables_changed(closures: Sequence[Closure], values: Sequence[Any]) -> Any:
    """Guards variables that a block reads directly, which no snapshot can stand in for.

    Returns a factor for its gradients, or `None` if it reads none.
    """
    checks = []
    for closure, before in zip(closures, values, strict=True):
        if closure.tensor.dtype == tf.resource and before.dtype != tf.resource:
            now = tf.raw_ops.ReadVariableOp(resource=closure.origin, dtype=before.dtype)
            checks.append(tf.reduce_all((now == before) | (before != before)))
    if not checks:
        return None
    error = refusal(
        "reads a `tf.Variable`, or a variable inside a `tf.function`, that changed before the "
        "gradient was taken",
        "Use a `keras.Variable` outside any inner `tf.function`, or assign it later.",
    )
    return tf.where(passed(functools.reduce(tf.logical_and, checks), str(error)), 1.0, math.nan)
