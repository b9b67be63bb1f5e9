"""TensorFlow's tapes and forward accumulators."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.private_keras.lookup import Module, attribute

forwardprop_util = Module("tensorflow.python.eager.forwardprop_util")
pywrap_tfe = Module("tensorflow.python.pywrap_tfe")
record = Module("tensorflow.python.eager.record")


def stop_recording() -> contextlib.AbstractContextManager[None]:
    """Hides the enclosed ops from every tape."""
    return record.stop_recording()


def is_recorded(tensors: Sequence[Any]) -> bool:
    """Whether a `tf.GradientTape` watches any of `tensors`."""
    return bool(record.should_record_backprop(list(tensors)))


def gradient_order(tensor: Any) -> int:
    """Returns 0 if no tape or accumulator watches `tensor`, 1 if one does, and otherwise 2.

    A persistent tape counts as several.
    """
    return int(pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes([tensor]))


def record_as_copy(tensor: Any, source: Any, backward: Callable[[Any], Any] = lambda x: x) -> None:
    """Tells tapes that the gradient of `tensor` goes to `source`, whatever op made it."""
    record.record_operation("copy", [tensor], [source], lambda x: [backward(x)], lambda x: [x])


def has_tangent(tensors: Sequence[Any]) -> bool:
    """Whether a `tf.autodiff.ForwardAccumulator` watches any of `tensors`."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def any_tape() -> bool:
    """Whether a tape or a forward accumulator is recording."""
    return bool(record.could_possibly_record())


def variable_watcher() -> Any:
    """Returns a context whose `watched_variables()` are the trainable ones read inside it."""
    return record.VariableWatcher()


def next_serial() -> int:
    """Returns a number above the serial of every eager tensor so far, and below all later."""
    return int(pywrap_tfe.TFE_Py_UID())


def serial(tensor: Any) -> int:
    """Returns the number of an eager tensor."""
    return int(attribute(tensor, "_id"))


def erase_from_tapes(serials: Iterable[int]) -> None:
    """Makes tapes release what they hold to differentiate these tensors. Give the newest first."""
    for number in serials:
        pywrap_tfe.TFE_Py_TapeSetDeleteTrace(number)


def captured(tensor: Any) -> Any:
    """Returns `tensor` as ops made now will see it, with tapes told that the two are one."""
    if tf.executing_eagerly():
        return tensor
    inner = tf.compat.v1.get_default_graph().capture(tensor)
    if inner is not tensor:  # The backward graph of a loop does not tell them.
        record_as_copy(inner, tensor)
    return inner
