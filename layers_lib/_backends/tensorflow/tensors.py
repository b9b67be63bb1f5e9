"""Conversions, sizes that are known only at run time, and checks of data."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib._backends.tensorflow import private

SHAPE_ERRORS = (ValueError, tf.errors.InvalidArgumentError)

alias = tf.identity
as_written = tf.autograph.experimental.do_not_convert
converted_like_caller = private.converted_like_caller
exact_sum = tf.add_n
known_value = tf.get_static_value
largest = tf.reduce_max
product = tf.matmul
smallest = tf.reduce_min
squared_difference = tf.math.squared_difference
with_checked_shape = tf.ensure_shape


def converted(value: Any, hint: Any, wanted: Any) -> Any:
    return tf.convert_to_tensor(value, dtype_hint=hint)


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable)


def with_shape(x: Any, shape: Any) -> Any:
    x.set_shape(shape)
    return x


def sizes_of(x: Any) -> Any:
    return tf.shape(x) if x.shape.rank is None else keras.ops.shape(x)


def sizes_agree(sizes: Sequence[Any], others: Sequence[Any], message: str) -> Any:
    if all(isinstance(size, int) for size in (*sizes, *others)):
        return True
    both = [tf.stack(sizes), tf.stack(others)]
    return passed(tf.reduce_all(both[0] == both[1]), message, lambda: both)


def passed(fine: Any, message: str, details: Callable[[], Sequence[Any]]) -> Any:
    """Raises `InvalidArgumentError`."""
    if private.in_xla_context():  # It would drop the assertion, with a warning.
        return fine
    data = [message, *details()]
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=tf.reduce_all(fine), data=data, summarize=8)]
    ):
        return tf.identity(fine)
