"""Recurrences and folds. TensorFlow's file says what each is for."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from layers_lib._backends.jax.tensors import known_value

# Any other transformation that is given an assignment raises an error of JAX's own.
MAPS = {"vectorized_map": keras.ops.vectorized_map, "map": jax.lax.map}
WHILE_LOOP = jax.lax.scan


def scan(
    step: Callable[[Any, Any], Any], start: Any, sequences: Any, *, reverse: bool = False
) -> Any:
    return jax.lax.scan(lambda *both: (step(*both),) * 2, start, sequences, reverse=reverse)[1]


def fold(
    visit: Callable[[Any, Any, int], tuple[Any, list[Any]]],
    state: Any,
    count: Any,
    size: int,
    like: Sequence[Any] = (),
) -> tuple[Any, list[Any]]:
    if not isinstance(count, int) or count <= size:  # Shape inference needs no loop.
        return visit(state, 0, count)
    chunks, rest = divmod(count, size)
    starts = jnp.arange(chunks, dtype=jnp.int32) * size
    state, stacks = jax.lax.scan(lambda state, start: visit(state, start, size), state, starts)
    joined = [stack.reshape(chunks * size, *stack.shape[2:]) for stack in stacks]
    if not rest:
        return state, joined
    state, last = visit(state, chunks * size, rest)
    return state, [jnp.concatenate(pair) for pair in zip(joined, last, strict=True)]


def only_if_set(plain: Callable[..., Any], flag: Any, inputs: Any, message: str) -> Any:
    """NaN alone would not say what to do, so a compiled step also calls back to raise."""

    def refuse(value: Any) -> None:
        if not value:
            raise ValueError(message)

    if known_value(value := flag.value) is None:
        jax.lax.cond(value == 0, lambda: jax.debug.callback(refuse, value), lambda: None)
    return plain(flag, inputs, message)


def repeat(visit: Callable[..., Any], state: Any, *columns: Any) -> Any:
    entries = [jnp.asarray(column, jnp.int32) for column in columns]
    return jax.lax.scan(lambda state, row: (visit(state, *row), None), state, entries)[0]


shelf = stacked = jnp.asarray


def taken(shelf: Any, index: Any) -> Any:
    return jax.lax.dynamic_index_in_dim(shelf, index, keepdims=False)


def replaced(shelf: Any, index: Any, tensor: Any) -> Any:
    return jax.lax.dynamic_update_index_in_dim(shelf, tensor, index, 0)
