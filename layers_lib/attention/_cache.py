"""What attention keeps of earlier steps, and the positions that follow from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from keras import ops

from layers_lib._core.decoding import checked_state
from layers_lib._core.shapes import shape_of, with_shape
from layers_lib._core.tensors import as_tensor, with_entries

NO_LIMIT = -1


class Steps(NamedTuple):
    """`[batch, steps, ...]` tensors, where `real` is 0 or 1. In a cache they form a ring."""

    keys: Any
    values: Any
    real: Any
    segments: Any


class Cursor(NamedTuple):
    """Where each row stands.

    Attributes:
        position: The next one.
        segment: That of the last real step.
        room: The steps that are left.
        oldest: The slot at which the ring starts.
    """

    position: Any
    segment: Any
    room: Any
    oldest: Any


def empty(batch: Any, slots: int, head_shape: Any, dtype: str, room: int) -> dict[str, Any]:
    vectors = [ops.zeros([batch, slots, *head_shape], dtype) for _ in range(2)]
    flags = [ops.zeros([batch, slots], "int32") for _ in range(2)]
    cursor = Cursor(*(ops.zeros([batch], "int32") + n for n in (0, 0, room, 0)))
    return as_state(Steps(*vectors, *flags), cursor)


def as_state(steps: Steps, cursor: Cursor) -> dict[str, Any]:
    return steps._asdict() | cursor._asdict()


def from_state(state: Any, x: Any, head_shape: Any) -> tuple[Steps, Cursor]:
    if not isinstance(state, Mapping) or state.keys() != {*Steps._fields, *Cursor._fields}:
        raise ValueError(
            "`state` must be the dict that `initial_state` or `step` returned. "
            f"Received: {type(state).__name__}"
        )
    sizes = [shape_of(x)[0], None, *head_shape]
    vectors = [checked_state(state[name], x, sizes, x.dtype) for name in Steps._fields[:2]]
    numbers = [as_tensor(state[name], "int32") for name in (*Steps._fields[2:], *Cursor._fields)]
    return Steps(*vectors, *numbers[:2]), Cursor(*numbers[2:])


def extended(cached: Steps, oldest: Any, new: Steps) -> tuple[Steps, Steps, Any]:
    """Returns the steps to attend to, then the next cache and its oldest slot.

    A single step takes the oldest one's slot, which a compiled loop does in place. The order does
    not matter to it, since a cache holds nothing that is later or outside the window.
    """
    (batch, slots), count = ops.shape(cached.real), ops.shape(new.keys)[1]
    rows = ops.arange(batch, dtype="int32")
    if shape_of(new.keys)[1] == 1:
        pairs = zip(cached, new, strict=True)
        ring = Steps(*(with_entries(old, rows, oldest, x[:, 0]) for old, x in pairs))
        return ring, ring, (oldest + 1) % slots
    order = rows[:, None] * slots + (oldest[:, None] + ops.arange(slots, dtype="int32")) % slots
    flat = (ops.take(ops.reshape(x, [-1, *x.shape[2:]]), ops.ravel(order), 0) for x in cached)
    in_order = (ops.reshape(x, ops.shape(old)) for x, old in zip(flat, cached, strict=True))
    joined = Steps(*(ops.concatenate(pair, 1) for pair in zip(in_order, new, strict=True)))
    kept = (with_shape(x[:, count:], old.shape) for x, old in zip(joined, cached, strict=True))
    return joined, Steps(*kept), ops.zeros_like(oldest)


def positions_of(real: Any, segments: Any, position: Any, segment: Any) -> Any:
    """Numbers the real steps on from `position`, and from 0 wherever their segment changes.

    Args:
        real: `[batch, steps]`, 0 or 1.
        segments: `[batch, steps]`, or `None` if they do not change.
        position: `[batch]`.
        segment: `[batch]`. That of the real step before these.
    """
    earlier = ops.cumsum(real, 1) - real
    if segments is None:
        return earlier + position[:, None]
    of_real_steps = ops.concatenate([segment[:, None], _ones_first(real, segments)], 1)
    starts = real * ops.cast(segments != ops.take_along_axis(of_real_steps, earlier, 1), "int32")
    origins = ops.concatenate([-position[:, None], _ones_first(starts, earlier)], 1)
    return earlier - ops.take_along_axis(origins, ops.cumsum(starts, 1), 1)


def _ones_first(flags: Any, values: Any) -> Any:
    """Moves the values whose flag is 1 to the front of each row, in their order."""
    count = ops.shape(flags)[1]
    ranks = ops.arange(count, dtype="int32") + (1 - flags) * count
    return ops.take_along_axis(values, ops.argsort(ranks, 1), 1)


def of_the_last_real(real: Any, values: Any, otherwise: Any) -> Any:
    count = ops.sum(real, 1)
    is_last = real * ops.cast(ops.cumsum(real, 1) == count[:, None], "int32")
    return ops.where(count > 0, ops.cast(ops.sum(values * is_last, 1), "int32"), otherwise)
