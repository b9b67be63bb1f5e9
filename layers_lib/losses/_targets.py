"""The labels and smoothed targets that every form of cross entropy shares."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from keras import ops

from layers_lib._core.arguments import boolean, option, real_number, whole_number
from layers_lib._core.dtypes import dtype_of, is_float, widest_integer
from layers_lib._core.shapes import can_be_equal, shape_of, sizes_agree
from layers_lib._core.tensors import as_tensor, constant, largest, leading, passed, smallest

_LARGEST_EXACT_LABEL = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}


def target_options(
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
        bad: Whether it counts and its label is no class. Only a compiled program lets that pass.
        on: What the label gets beyond the other classes.
        off: What each class gets.
        offset: What to add to each loss.
        is_smoothed: Whether `off` may be anything but 0.
    """

    ids: Any
    counted: Any
    bad: Any
    on: Any
    off: Any
    offset: Any
    is_smoothed: bool

    def cross_entropy(self, ids: Any, logits: Any) -> Any:
        """Returns the cross entropy of `logits` against the targets of some of the `ids`."""
        # The loss is the same for any shift, so holding this one constant is exact at every order.
        shifted = logits - ops.stop_gradient(largest(logits, -1, keepdims=True))
        is_label = ops.arange(ops.shape(logits)[-1], dtype="int32") == ids[..., None]
        if self.is_smoothed:
            target = ops.where(is_label, self.on + self.off, self.off)
            # A banned class, whose logit is -inf, costs nothing unless the target has a share.
            expected = ops.sum(ops.where(target == 0, 0, shifted) * target, -1)
        else:
            expected = ops.sum(ops.where(is_label, shifted, 0), -1)
        return ops.log(ops.sum(ops.exp(shifted), -1)) - expected

    def finished(self, losses: Any) -> Any:
        """Turns cross entropies against these targets into the losses that users see."""
        dtype = losses.dtype
        # A product, so that a bad label spoils the gradient too.
        spoilers = ops.where(self.bad, constant(math.nan, dtype), ops.ones((), dtype))
        return ops.where(self.counted, (losses + self.offset) * spoilers, ops.zeros((), dtype))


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
    if labels.ndim is None or not can_be_equal(labels.shape, vectors.shape[:-1]):
        raise ValueError(f"{_misaligned(name)} {shape_of(labels)} and {shape_of(vectors)}")
    _check_label_dtype(name, dtype_of(labels), vocabulary)
    labels = labels if dtype_of(labels) == "float64" else _widened(labels)
    aligned = sizes_agree(ops.shape(labels), ops.shape(vectors)[:-1], _misaligned(name))
    counted = ops.ones_like(labels, "bool")
    if mask is not None:
        counted = counted & leading("mask", as_tensor(mask, "bool"), shape_of(labels))
    if options["ignore_class"] is not None:
        counted = counted & (labels != options["ignore_class"])
    ids = ops.cast(labels, "int32")
    valid = (ids >= 0) & (ids < vocabulary) & (ops.cast(ids, labels.dtype) == labels)
    message = (
        f"`{name}` must hold whole numbers from 0 to below the vocabulary's size, or "
        "`ignore_class`. Received size, lowest label and highest label:"
    )
    fine = passed(
        valid | ~counted, message, lambda: [vocabulary, smallest(labels), largest(labels)]
    )
    bad = ~(fine & aligned)
    ids = ops.where(counted & ~bad, ids, 0)
    classes = ops.cast(vocabulary, vectors.dtype)
    on, off = _shares(options["label_smoothing"], options["convention"], classes)
    offset = 0.0
    if options["subtract_entropy"]:
        offset = _x_log_x(on + off) + (classes - 1) * _x_log_x(off)
    return Targets(ids, counted, bad, on, off, offset, options["label_smoothing"] > 0)


def _widened(labels: Any) -> Any:
    if is_float(labels):
        return ops.cast(labels, "float32")
    return ops.cast(labels, "int32" if dtype_of(labels) in ("int32", "bool") else widest_integer())


def _shares(smoothing: float, convention: str, classes: Any) -> tuple[Any, Any]:
    if convention == "keras":
        return constant(1 - smoothing, classes.dtype), smoothing / classes
    off = smoothing / ops.maximum(classes - 1, 1)
    return 1 - smoothing - off * ops.minimum(classes - 1, 1), off


def _x_log_x(x: Any) -> Any:
    return x * ops.log(ops.where(x > 0, x, ops.ones_like(x)))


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
            f"`{name}` is {dtype}, which cannot tell all the labels apart. Pass integers."
        )
