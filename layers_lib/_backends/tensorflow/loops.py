"""Recurrences, and loops over chunks in which only one chunk's tensors are alive at a time."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.private_keras.calls import backing_variable

# `visit(state, start, size)` returns the new state, and pieces with a row for each index.
Visit = Callable[[Any, Any, Any], tuple[Any, list[Any]]]


# The loops in which a layer sees a part of its batch at a time.
MAPS = {"vectorized_map": tf.vectorized_map, "map_fn": tf.compat.v1.map_fn}
WHILE_LOOP = tf.compat.v1.while_loop


def scan(
    step: Callable[[Any, Any], Any], start: Any, sequences: Any, *, reverse: bool = False
) -> Any:
    """Returns every `state = step(state, slices)`, along the first axis of a tuple of tensors."""
    return tf.scan(step, sequences, start, reverse=reverse)


def outside_the_loop(inputs: Any) -> Any:
    return inputs.graph.as_default() if tf.is_symbolic_tensor(inputs) else contextlib.nullcontext()


def only_if_set(flag: Any, inputs: Any, message: str) -> Any:
    """The variable can be read while tracing, so this raises even under XLA."""
    with tf.init_scope():
        if not backing_variable(flag).numpy():
            raise ValueError(message)
    return inputs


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
    visit: Visit, state: Any, count: Any, size: Any, like: Sequence[Any] = ()
) -> tuple[Any, list[Any]]:
    """Folds `visit` over `range(count)`, and joins its pieces, whose rows are as in `like`."""
    specs = [tf.TensorSpec(x.shape[1:], x.dtype) for x in like]
    if isinstance(count, int):
        chunks, rest = divmod(count, size)
        if not chunks:
            return visit(state, 0, count)
        if not rest:
            return _loop(visit, state, chunks, size, specs)
    else:
        size = tf.minimum(size, count)  # XLA compiles the body even for no chunks.
        chunks = tf.maximum(count - 1, 0) // tf.maximum(size, 1)
    state, joined = _loop(visit, state, chunks, size, specs)
    state, last = visit(state, chunks * size, count - chunks * size)
    return state, [tf.concat(pair, 0) for pair in zip(joined, last, strict=True)]


def repeat(visit: Callable[..., Any], state: Any, *columns: Any) -> Any:
    """Folds `visit(state, *entries)` over the entries of equally long vectors of integers."""
    columns = tuple(tf.cast(column, tf.int32) for column in columns)
    count = tf.size(columns[0]) if columns[0].shape[0] is None else columns[0].shape[0]
    return tf.while_loop(
        lambda index, _: index < count,
        lambda index, state: (index + 1, visit(state, *(column[index] for column in columns))),
        (0, state),
        parallel_iterations=1,
        maximum_iterations=count,
    )[1]


# A shelf is a stack of tensors of which a loop replaces one at a time, without copying the others.


def shelf(stack: Any) -> Any:
    count = tf.shape(stack)[0] if stack.shape[0] is None else stack.shape[0]
    empty = tf.TensorArray(
        stack.dtype, count, clear_after_read=False, element_shape=stack.shape[1:]
    )
    return empty.unstack(stack)


def taken(shelf: Any, index: Any) -> Any:
    """`shelf` may also be a stack."""
    return shelf.read(index) if isinstance(shelf, tf.TensorArray) else shelf[index]


def replaced(shelf: Any, index: Any, tensor: Any) -> Any:
    return shelf.write(index, tensor)


def stacked(shelf: Any) -> Any:
    return shelf.stack()
