"""A loop over the chunks of an axis, in which only one chunk's tensors are alive at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# `visit(state, start, size)` returns the new state, and pieces with a row for each index.
Visit = Callable[[Any, Any, Any], tuple[Any, list[Any]]]


def _loop(
    visit: Visit, state: Any, chunks: Any, size: Any, specs: Sequence[tf.TensorSpec]
) -> tuple[Any, list[Any]]:
    def body(index: Any, state: Any, arrays: list[Any]) -> Any:
        state, pieces = visit(state, index * size, size)
        return index + 1, state, [a.write(index, p) for a, p in zip(arrays, pieces, strict=True)]

    def new_array(spec: tf.TensorSpec) -> Any:
        if isinstance(chunks, int):
            return tf.TensorArray(spec.dtype, chunks, element_shape=[size, *spec.shape])
        # There may be no chunks, and an empty array of an unknown shape cannot be stacked.
        spare = tf.zeros([size, *spec.shape], spec.dtype)
        return tf.TensorArray(spec.dtype, chunks + 1).write(chunks, spare)

    _, state, arrays = tf.while_loop(
        lambda index, *_: index < chunks,
        body,
        (0, state, [new_array(spec) for spec in specs]),
        parallel_iterations=1,  # More would hold more logits at once.
        maximum_iterations=chunks,
    )
    joined = [tf.reshape(a.stack(), [-1, *s.shape]) for a, s in zip(arrays, specs, strict=True)]
    return state, joined if isinstance(chunks, int) else [x[: chunks * size] for x in joined]


def fold(
    visit: Visit, state: Any, count: Any, size: Any, specs: Sequence[tf.TensorSpec] = ()
) -> tuple[Any, list[Any]]:
    """Folds `visit` over `range(count)`, and joins its pieces, whose rows have these `specs`."""
    if isinstance(count, int):
        chunks, rest = divmod(count, size)
        if not chunks:
            return visit(state, 0, count)
        if not rest:
            return _loop(visit, state, chunks, size, specs)
    else:
        size = tf.maximum(tf.minimum(size, count), 1)
        chunks = tf.maximum(count - 1, 0) // size
    state, joined = _loop(visit, state, chunks, size, specs)
    state, last = visit(state, chunks * size, count - chunks * size)
    return state, [tf.concat(pair, 0) for pair in zip(joined, last, strict=True)]
