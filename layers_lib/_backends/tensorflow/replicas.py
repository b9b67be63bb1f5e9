"""Sums and means over a batch that replicas share.

Keras and `tf.distribute` add the replicas' gradients. To report a loss, Keras averages the
replicas' values by their numbers of examples, and a hand-written loop adds them. So here each
replica gets the gradient of its own examples, but an equal part of the whole batch's value.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from layers_lib._backends.private_keras.calls import in_symbolic_scope
from layers_lib._backends.private_keras.scopes import in_compiled_loss
from layers_lib._backends.tensorflow import private


class OutOfReachError(ValueError):
    """The running code is in a graph of its own, from which no other replica can be reached."""

    __init__ = Exception.__init__  # Without this, AutoGraph raises another class in its place.


def part_of_mean(total: Any, weight: Any) -> Any:
    """Returns this replica's part of `sum(total) / sum(weight)`, or 0 if there is no weight."""
    mean = mean_to_add(total, weight)
    return mean if _count() == 1 else mean / _count()


def mean_to_add(total: Any, weight: Any) -> Any:
    """Returns the whole mean for `add_loss`. Keras divides that by the number of replicas."""
    if _count() == 1:
        return tf.math.divide_no_nan(total, weight)
    whole_total, whole_weight = _added_up(total, weight)
    mean = tf.math.divide_no_nan(whole_total, whole_weight)
    # Its slopes in `total` and `weight` are those of the mean.
    tangent = tf.math.divide_no_nan(total - mean * weight, whole_weight)
    return _with_value(tangent * _count(), mean)


def part_of_sum(total: Any) -> Any:
    """Returns a replica's own sum, except to Keras, which would misreport it for uneven shares."""
    if _count() > 1 and in_compiled_loss():
        with contextlib.suppress(OutOfReachError):
            return _with_value(total, _added_up(total)[0] / _count())
    return total


def shape_to_plan_for(shape: Any) -> Any:
    """A replay takes its block's sums again, and the replicas' sums are paired by their order."""
    if _count() == 1:
        return shape
    own, context = functools.partial(tuple, shape), tf.distribute.get_replica_context()

    def largest(strategy: Any, each: Any) -> Any:
        return max(strategy.experimental_local_results(each), key=lambda one: math.prod(one()))

    try:  # As a function, since TensorFlow would take a tuple apart.
        with _reaching_the_others(""):
            return context.merge_call(largest, (own,))()
    except OutOfReachError:  # Then there are no sums either.
        return shape


def is_shared(tensor: Any) -> bool:
    return _count() > 1


def from_each_replica(own: Any, instead: str) -> Any:
    """A collective cannot be inside `tf.cond`, so it always runs."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return own[None]
    is_mine = tf.range(context.num_replicas_in_sync) == context.replica_id_in_sync_group
    return _sum_over_replicas(tf.where(is_mine[:, None, None], own, 0), instead)


def _sum_over_replicas(tensor: Any, instead: str) -> Any:
    with _reaching_the_others(instead):
        return tf.distribute.get_replica_context().all_reduce("sum", tensor)


@contextlib.contextmanager
def _reaching_the_others(instead: str) -> Iterator[None]:
    """Leaves each replica the losses that its layers have added so far."""
    try:
        with private.own_results_kept():
            yield
    except RuntimeError as error:
        if "merge_call" not in str(error):
            raise
        raise OutOfReachError(
            "A mean or a statistic of the whole batch needs a sum over replicas, and TensorFlow "
            "cannot take one in a `tf.function`, a `tf.cond` or a loop that is inside "
            f"`strategy.run`. Compute it outside of that, or {instead}."
        ) from error


def _count() -> int:
    context = tf.distribute.get_replica_context()
    return 1 if context is None or in_symbolic_scope() else context.num_replicas_in_sync


def _added_up(*scalars: Any) -> list[Any]:
    own = tf.stop_gradient(tf.stack(scalars))
    whole = _sum_over_replicas(own, "use `reduction='sum'` and divide the loss yourself")
    return list(tf.unstack(whole, len(scalars)))


def _with_value(tensor: Any, value: Any) -> Any:
    return tf.grad_pass_through(lambda _: tf.identity(value))(tensor)
