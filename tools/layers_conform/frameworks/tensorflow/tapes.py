"""Gradients by TensorFlow's tapes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from layers_conform.seam.framework import COTANGENT, Penalty
from layers_conform.seam.subject import Subject, Tensors
from layers_specs import Array


def to_numpy(tensor: Any) -> Array:
    return np.asarray(tf.convert_to_tensor(tensor).numpy() if tf.is_tensor(tensor) else tensor)


def weighted_sum(outputs: list[Any], cotangents: list[Any]) -> Any:
    """`sum(outputs * cotangents)`. Outputs of the wrong shape are left for the comparison."""
    total = tf.zeros((), tf.float64)
    for output, cotangent in zip(outputs, cotangents, strict=False):
        if output.dtype.is_floating and output.shape.is_compatible_with(cotangent.shape):
            total += tf.reduce_sum(tf.cast(output, tf.float64) * cotangent)
    return total


def gradients_of(tape: Any, total: Any, sources: Tensors) -> Tensors:
    """Dense gradients, with zeros where `total` does not depend on a source."""
    found = tape.gradient(total, sources) if sources else {}
    return {
        key: tf.zeros_like(source) if found[key] is None else tf.convert_to_tensor(found[key])
        for key, source in sources.items()
    }


def penalty_sources(subject: Subject, tensors: Tensors) -> Tensors:
    return subject.sources(tensors) | {COTANGENT: tf.zeros((), tf.float64)}


def penalty_value(
    subject: Subject, penalty: Penalty, tensors: Tensors, distance: Any, apply: Callable[..., Any]
) -> Any:
    sources = subject.sources(tensors)
    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs, _ = apply(tensors, training=subject.case.training)
        pairs = zip(penalty.cotangents, penalty.shifts, strict=True)
        total = weighted_sum(outputs, [tf.constant(c) + distance * s for c, s in pairs])
    first = gradients_of(tape, total, sources)
    ways = [tf.constant(way) for way in penalty.inner.values()]
    return weighted_sum([first[key] for key in penalty.inner], ways)


def penalty_gradients(
    subject: Subject, penalty: Penalty, tensors: Tensors, apply: Callable[..., Any]
) -> Tensors:
    """`apply` is the subject's, in some wrapping."""
    sources = penalty_sources(subject, tensors)
    with tf.GradientTape() as tape:
        tape.watch(sources)
        value = penalty_value(subject, penalty, tensors, sources[COTANGENT], apply)
    return gradients_of(tape, value, sources)
