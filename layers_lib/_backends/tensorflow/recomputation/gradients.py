"""Ties results to a backward pass of one's own, and keeps that pass from running early."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import private


def is_differentiable(value: Any) -> bool:
    """Whether `value` is a dense tensor of a dtype that has gradients."""
    return isinstance(value, tf.Tensor) and (
        value.dtype.is_floating or value.dtype.is_complex or value.dtype == tf.variant
    )


def add_gradients(gradients: Iterable[Any]) -> Any:
    """Returns the sum of those that are not `None`, or `None`."""
    present = [gradient for gradient in gradients if gradient is not None]
    return tf.add_n(present) if len(present) > 1 else next(iter(present), None)


def after(causes: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """Returns copies of `tensors` that cannot be computed until `causes` have been.

    Otherwise a graph merges a replay with the first pass, or starts it at once, and saves nothing.
    XLA ignores control dependencies, so the copies subtract a zero that it cannot fold.
    """
    causes = [x.values if isinstance(x, tf.IndexedSlices) else x for x in causes]
    causes = [x for x in causes if x is not None and x.dtype.is_floating]
    if tf.executing_eagerly() or not causes:
        return [tf.identity(x) for x in tensors]
    heads = (tf.reshape(tf.stop_gradient(x), [-1])[:1] for x in causes)
    never = functools.reduce(tf.logical_or, (tf.reduce_any(tf.abs(x) < -1) for x in heads))
    zero = functools.cache(lambda dtype: tf.cast(never, dtype))
    return [
        x - zero(x.dtype)
        if x.dtype.is_floating or x.dtype in (tf.int32, tf.int64, tf.uint32)
        else tf.identity(x)
        for x in tensors
    ]


def with_gradient(
    results: Sequence[Any], sources: Sequence[Any], backward: Callable[[list[Any]], Sequence[Any]]
) -> list[Any]:
    """Returns `results` as functions of `sources`.

    `backward` maps the results' gradients to those of the sources. It gets `None` for a result
    that the target does not depend on.
    """
    if not results:
        return []
    count = len(results)
    chosen = [index for index, source in enumerate(sources) if is_differentiable(source)]
    if private.has_tangent([sources[index] for index in chosen]):
        raise ValueError(
            "Forward-mode differentiation is not supported through recomputation. Use a "
            "`tf.GradientTape`, or call the wrapped `fn` or layers themselves."
        )
    reached: set[int] = set()

    def gradient(*cotangents: Any) -> list[Any]:
        used = set(reached or range(count))
        reached.clear()
        dense = [tf.convert_to_tensor(x) if i in used else None for i, x in enumerate(cotangents)]
        gradients = backward(dense)
        return [None] * count + [gradients[index] for index in chosen]

    @tf.custom_gradient
    def recomputed(*tensors: Any) -> Any:
        return list(tensors[:count]), gradient

    def marked(index: int, result: Any) -> Any:
        # TensorFlow gives unused results a gradient of zeros, which an infinite slope turns to NaN.
        def note(cotangent: Any) -> Any:
            reached.add(index)
            return cotangent

        return tf.custom_gradient(lambda x: (x, note))(result)

    tied = recomputed(*results, *(sources[index] for index in chosen))
    return list(tied) if count == 1 else [marked(i, result) for i, result in enumerate(tied)]
