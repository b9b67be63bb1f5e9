"""Recurrences and folds. TensorFlow's file says what each is for."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

# A loop in Python cannot be told from separate calls.
MAPS = {"vectorized_map": keras.ops.vectorized_map, "map": keras.ops.map, "scan": keras.ops.scan}
WHILE_LOOP = keras.ops.while_loop


@torch.compiler.disable  # It would be unrolled, and compiled again for each length.
def scan(
    step: Callable[[Any, Any], Any], start: Any, sequences: Any, *, reverse: bool = False
) -> Any:
    slices, way = list(zip(*map(torch.unbind, sequences), strict=True)), -1 if reverse else 1
    states = list(itertools.accumulate(slices[::way], step, initial=start))[1:][::way]
    if isinstance(start, tuple):
        return tuple(map(torch.stack, zip(*states, strict=True)))
    return torch.stack(states)


def fold(
    visit: Callable[[Any, Any, int], tuple[Any, list[Any]]],
    state: Any,
    count: int,
    size: int,
    like: Sequence[Any] = (),
) -> tuple[Any, list[Any]]:
    wholes: list[Any] = []
    for start in range(0, max(count, 1), size):
        state, pieces = visit(state, start, min(size, count - start))
        # Joining the pieces at the end would hold them twice.
        wholes = wholes or [piece.new_empty(count, *piece.shape[1:]) for piece in pieces]
        for whole, piece in zip(wholes, pieces, strict=True):
            whole[start : start + size] = piece
    return state, wholes


def repeat(visit: Callable[..., Any], state: Any, *columns: Any) -> Any:
    for entries in zip(*(column.tolist() for column in columns), strict=True):
        state = visit(state, *entries)
    return state


shelf = list
stacked = torch.stack


def taken(shelf: list[Any], index: int) -> Any:
    return shelf[index]


def replaced(shelf: list[Any], index: int, tensor: Any) -> Any:
    shelf[index] = tensor
    return shelf
