"""Runs a function of independent rows through XLA, without a compilation for each row count.

XLA compiles once for each shape. So the rows go through in blocks of one fixed size, and the
remainder through ordinary ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import private

# Takes tensors of rows, then tensors that all rows share. Returns rows, then sums over rows.
RowFunction = Callable[..., tuple[Sequence[Any], Sequence[Any]]]

# Slices that start at a multiple of this many rows are aligned, so they are views and not copies.
_ALIGNMENT = 16


def is_cpu_host() -> bool:
    """Whether ops run on CPUs."""
    if isinstance(tf.distribute.get_strategy(), tf.distribute.TPUStrategy):
        return False
    scope = "" if tf.executing_eagerly() else tf.constant(0).device
    for name in (scope, private.eager_device_scope()):
        if asked := tf.DeviceSpec.from_string(name).device_type:
            return bool(asked == "CPU")
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def can_help() -> bool:
    """Whether `run` would do anything but call its function."""
    return is_cpu_host() and bool(tf.test.is_built_with_xla()) and not private.in_xla_context()


def run(
    function: RowFunction,
    rows: Sequence[Any],
    shared: Sequence[Any],
    block_elements: int,
    *,
    whole_if_fixed: bool = False,
) -> tuple[Sequence[Any], Sequence[Any]]:
    """Returns `function(*rows, *shared)`.

    Args:
        function: Hashable, and equal to itself on the next call.
        rows: Tensors of shape `[count, a known size]`.
        shared: Tensors that every block receives.
        block_elements: The size of a block of `rows[0]`: enough to hide the cost of a launch, and
            little enough to stay in the cache.
        whole_if_fixed: Whether a trace that can only ever see one count should make it a single
            block, which saves joining the results.
    """
    count, depth = rows[0].shape
    size = _block_size(block_elements, depth)
    if not can_help() or (count is not None and count < size):
        return function(*rows, *shared)
    if whole_if_fixed and count is not None and not tf.executing_eagerly():
        return compiled(function, _signature(count, rows, shared))(*rows, *shared)
    return _looped(function, size, len(rows), _signature(None, rows, shared))(*rows, *shared)


def run_within_xla(function: RowFunction, rows: Sequence[Any], block_elements: int) -> list[Any]:
    """Returns the rows of `function(*rows)` to a compiled caller, in blocks that fit the cache.

    The count of rows is known, and at least a block. The last block overlaps the one before.
    """
    count, depth = rows[0].shape
    size = _block_size(block_elements, depth)
    blocks = -(-count // size)
    on_block = compiled(function, _signature(size, rows, []))

    def step(index: Any, stacks: Sequence[Any]) -> tuple[Any, list[Any]]:
        start = tf.minimum(index * size, count - size)
        new_rows, _ = on_block(*(tf.slice(x, [start, 0], [size, x.shape[1]]) for x in rows))
        # Not a `tf.TensorArray`, which XLA cannot compile within `tf.vectorized_map`.
        pairs = zip(stacks, new_rows, strict=True)
        return index + 1, [tf.tensor_scatter_nd_update(s, [[index]], x[None]) for s, x in pairs]

    empty = [tf.zeros([blocks, *x.shape], x.dtype) for x in on_block.structured_outputs[0]]
    _, stacks = tf.while_loop(lambda *_: True, step, (0, empty), maximum_iterations=blocks)
    whole, overlap = (blocks - 1) * size, blocks * size - count
    flat = (tf.reshape(stack, [blocks * size, -1]) for stack in stacks)
    return [tf.concat([x[:whole], x[whole + overlap :]], 0) for x in flat]


def _block_size(block_elements: int, depth: int) -> int:
    return max(block_elements // depth // _ALIGNMENT * _ALIGNMENT, 1)


def _signature(count: int | None, rows: Sequence[Any], shared: Sequence[Any]) -> tuple[Any, ...]:
    return (
        *(tf.TensorSpec([count, x.shape[1]], x.dtype) for x in rows),
        *(tf.TensorSpec(x.shape, x.dtype) for x in shared),
    )


# Cached, so that the layers of a model share a trace and a compilation.
@functools.lru_cache(maxsize=256)
def compiled(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    """Returns `function` under XLA, for arguments that fit the `tf.TensorSpec`s of `signature`."""
    return _traced(function, signature, jit_compile=True)


@functools.lru_cache(maxsize=256)
def _looped(
    function: RowFunction, size: int, row_arguments: int, signature: tuple[Any, ...]
) -> RowFunction:
    def in_blocks(*arguments: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        rows, shared = arguments[:row_arguments], arguments[row_arguments:]
        on_block = compiled(function, _signature(size, rows, shared))
        count = tf.shape(rows[0])[0]
        blocks = count // size
        last_rows, last_sums = function(*(x[blocks * size :] for x in rows), *shared)

        def with_blocks() -> tuple[Sequence[Any], Sequence[Any]]:
            # XLA and `tf.vectorized_map` need pieces of one shape, so the remainder is padded.
            # Where there is none, the loop overwrites it.
            last = tf.maximum(count - 1, 0) // size
            pieces = [
                tf.TensorArray(x.dtype, last + 1, element_shape=[size, x.shape[1]]).write(
                    last, tf.pad(x, [[0, size - count % size], [0, 0]])
                )
                for x in last_rows
            ]
            # Adds rows only where XLA reuses this trace and compiles the branch not taken.
            padded = [tf.pad(x, [[0, tf.maximum(size - count, 0)], [0, 0]]) for x in rows]

            def step(index: Any, pieces: Sequence[Any], totals: Sequence[Any]) -> tuple[Any, ...]:
                block = (tf.slice(x, [index * size, 0], [size, x.shape[1]]) for x in padded)
                new_rows, sums = on_block(*block, *shared)
                pieces = [piece.write(index, x) for piece, x in zip(pieces, new_rows, strict=True)]
                return index + 1, pieces, [total + x for total, x in zip(totals, sums, strict=True)]

            start = 0, pieces, list(last_sums)
            _, pieces, totals = tf.while_loop(lambda index, *_: index < blocks, step, start)
            return [piece.concat()[:count] for piece in pieces], totals

        return tf.cond(blocks > 0, with_blocks, lambda: (list(last_rows), list(last_sums)))

    return _traced(in_blocks, signature, jit_compile=False)


def _traced(function: RowFunction, signature: tuple[Any, ...], *, jit_compile: bool) -> RowFunction:
    # A cached trace must hold on to neither the first caller's graph nor its device.
    with tf.init_scope(), tf.device(None):
        traced = tf.function(function, jit_compile=jit_compile, autograph=False)
        return traced.get_concrete_function(*signature)
