"""The labels and smoothed targets that every form of cross entropy shares."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from layers_lib import _private
from layers_lib._arguments import boolean, option, real_number, whole_number
from layers_lib._tensors import as_tensor, leading

_LARGEST_EXACT_LABEL = {tf.bfloat16: 2**8, tf.float16: 2**11, tf.float32: 2**24}


def checked_options(
    label_smoothing: Any, ignore_class: Any, convention: Any, subtract_entropy: Any
) -> dict[str, Any]:
    """Returns the options that describe the targets, by name."""
    ignored = None if ignore_class is None else whole_number("ignore_class", ignore_class)
    return {
        "label_smoothing": real_number("label_smoothing", label_smoothing, minimum=0, maximum=1),
        "ignore_class": ignored,
        "convention": option("convention", convention, ("keras", "t2t")),
        "subtract_entropy": boolean("subtract_entropy", subtract_entropy),
    }


@dataclasses.dataclass(frozen=True)
class Targets:
    """At each position, a distribution of `off` everywhere plus `on` at its id.

    Attributes:
        ids: The labels in int32, and 0 where they are bad or do not count.
        counted: Whether a position is neither masked nor ignored.
        bad: Whether it counts and its label is no class. Only XLA lets that pass.
        on: What the label gets beyond the other classes.
        off: What each class gets.
        offset: What to add to each loss.
    """

    ids: Any
    counted: Any
    bad: Any
    on: Any
    off: Any
    offset: Any

    def cross_entropy(self, ids: Any, logits: Any) -> Any:
        """Returns the cross entropy of `logits` against the targets of some of the `ids`."""
        # The loss is the same for any shift, so holding this one constant is exact at every order.
        shifted = logits - tf.stop_gradient(tf.reduce_max(logits, -1, keepdims=True))
        classes = logits.shape[-1] or tf.shape(logits)[-1]
        target = tf.one_hot(ids, classes, self.on + self.off, self.off)
        # A banned class, whose logit is -inf, costs nothing unless the target has a share in it.
        expected = tf.reduce_sum(tf.math.multiply_no_nan(shifted, target), -1)
        return tf.math.log(tf.reduce_sum(tf.exp(shifted), -1)) - expected

    def finished(self, losses: Any) -> Any:
        """Turns cross entropies against these targets into the losses that users see."""
        dtype = losses.dtype
        # A product, so that under XLA a bad label spoils the gradient too.
        spoilers = tf.where(self.bad, tf.constant(math.nan, dtype), tf.ones((), dtype))
        return tf.where(self.counted, (losses + self.offset) * spoilers, tf.zeros((), dtype))


def read_targets(
    name: str, labels: Any, vectors: Any, vocabulary: Any, mask: Any, options: Mapping[str, Any]
) -> Targets:
    """Checks and smooths `labels`.

    Args:
        name: What errors call the labels.
        labels: A tensor with a label for each of `vectors`.
        vectors: The logits or hidden states, in the dtype of the loss.
        vocabulary: The number of classes, as an `int` if it is known.
        mask: The Keras mask of `vectors`, or `None`.
        options: What `checked_options` returns.
    """
    if labels.shape.rank is None or not labels.shape.is_compatible_with(vectors.shape[:-1]):
        raise ValueError(f"{_misaligned(name)} {labels.shape} and {vectors.shape}")
    _check_label_dtype(name, labels.dtype, vocabulary)
    labels = labels if labels.dtype == tf.float64 else _widened(labels)
    counted = tf.ones_like(labels, tf.bool)
    if mask is not None:
        counted &= leading("mask", as_tensor(mask, tf.bool), labels.shape)
    if options["ignore_class"] is not None:
        counted &= labels != options["ignore_class"]
    ids = tf.cast(labels, tf.int32)
    valid = (ids >= 0) & (ids < vocabulary) & (tf.cast(ids, labels.dtype) == labels)
    bad = counted & ~valid
    with tf.control_dependencies(_assertions(name, labels, vectors, bad, vocabulary)):
        ids = tf.where(counted & valid, ids, 0)

    classes = tf.cast(vocabulary, vectors.dtype)
    on, off = _shares(options["label_smoothing"], options["convention"], classes)
    offset = 0.0
    if options["subtract_entropy"]:
        offset = _x_log_x(on + off) + (classes - 1) * _x_log_x(off)
    return Targets(ids, counted, bad, on, off, offset)


def _widened(labels: Any) -> Any:
    if labels.dtype.is_floating:
        return tf.cast(labels, tf.float32)
    return tf.cast(labels, tf.int32 if labels.dtype in (tf.int32, tf.bool) else tf.int64)


def _shares(smoothing: float, convention: str, classes: Any) -> tuple[Any, Any]:
    if convention == "keras":
        return tf.constant(1 - smoothing, classes.dtype), smoothing / classes
    off = smoothing / tf.maximum(classes - 1, 1)
    return 1 - smoothing - off * tf.minimum(classes - 1, 1), off


def _x_log_x(x: Any) -> Any:
    return x * tf.math.log(tf.where(x > 0, x, tf.ones_like(x)))


def _misaligned(name: str) -> str:
    return (
        f"`{name}` must hold one label for each vector of logits or hidden states: a class, not a "
        "one-hot row. Received shapes:"
    )


def _check_label_dtype(name: str, dtype: Any, vocabulary: Any) -> None:
    # For an unknown vocabulary, float32 is the least.
    highest = (vocabulary if isinstance(vocabulary, int) else 2**24) - 1
    if highest > _LARGEST_EXACT_LABEL.get(dtype, math.inf):
        raise ValueError(
            f"`{name}` is {dtype.name}, which cannot tell all the labels apart. Pass integers."
        )


def _assertions(name: str, labels: Any, vectors: Any, bad: Any, vocabulary: Any) -> list[Any]:
    if _private.in_xla_context():  # It would drop them, with a warning.
        return []
    shapes = [tf.shape(labels), tf.shape(vectors)]
    aligned = tf.reduce_all(shapes[0] == shapes[1][:-1])
    message = (
        f"`{name}` must hold whole numbers from 0 to below the vocabulary's size, or "
        "`ignore_class`. Received size, lowest label and highest label:"
    )
    extremes = [vocabulary, tf.reduce_min(labels), tf.reduce_max(labels)]
    return [
        tf.raw_ops.Assert(condition=aligned, data=[_misaligned(name), *shapes], summarize=8),
        tf.raw_ops.Assert(condition=~tf.reduce_any(bad), data=[message, *extremes]),
    ]
