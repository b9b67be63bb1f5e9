"""A linear recurrence whose backward pass is the same in reverse, with no tape through a loop."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import derived


def accumulated(plain: Callable[..., Any], decay: Any, drive: Any) -> Any:
    def tuned(decay: Any, drive: Any) -> tuple[Any, derived.Backward]:
        cells = plain(decay, drive)

        def backward(d_cells: Any) -> Sequence[Any]:
            next_decay = tf.pad(decay, [(0, 0), (0, 1), (0, 0)])[:, 1:]
            d_drive = plain(next_decay, d_cells, reverse=True)
            return [d_drive * tf.pad(cells, [(0, 0), (1, 0), (0, 0)])[:, :-1], d_drive]

        return cells, backward

    return derived.with_derived_gradient(plain, tuned, decay, drive)
