"""The loops that are calling a layer, of which neither Keras nor TensorFlow tells it."""

import dataclasses
import inspect
import sys
from typing import Any

import keras
import tensorflow as tf

from layers_lib._private.lookup import MovedError


@dataclasses.dataclass(frozen=True)
class Loop:
    """A loop that is running or being traced.

    Attributes:
        name: As users know it.
        owner: The `TimeDistributed`, if it is one. Other loops have only a name.
        layer: What it calls at each step.
        inputs: All its steps, as `[time, batch, ...]`.
        mask: Their mask, or `None`.
    """

    name: str
    owner: Any = None
    layer: Any = None
    inputs: Any = None
    mask: Any = None


def loops_over_one_batch() -> list[Loop]:
    """Returns the loops around the caller, from the inside out.

    A `tf.while_loop` counts only within a layer's call. Outside, it runs over batches.
    """
    maps = {
        _code(keras.layers.RNN.call): "keras.layers.RNN",
        _code(tf.vectorized_map): "vectorized_map",
        _code(tf.compat.v1.map_fn): "map_fn",
    }
    distributed = _code(keras.layers.TimeDistributed.call)
    while_loop, layer_call = _code(tf.compat.v1.while_loop), _code(keras.Layer.__call__)
    loops: list[Loop] = []
    in_while_loop = False
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code is distributed:
            if loops and loops[-1].name == "vectorized_map":  # Its way over an unknown length.
                loops.pop()
            loops.append(_time_distributed(frame.f_locals))
        elif frame.f_code in maps:
            loops.append(Loop(maps[frame.f_code]))
        elif frame.f_code is while_loop:
            in_while_loop = True
        elif frame.f_code is layer_call and in_while_loop:
            return [*loops, Loop("while_loop")]
    return loops


def _code(function: Any) -> Any:
    return inspect.unwrap(function).__code__


def _time_distributed(names: dict[str, Any]) -> Loop:
    if not {"inputs", "mask"} <= names.keys():
        raise MovedError("TimeDistributed.call.inputs")
    owner = names["self"]
    return Loop("TimeDistributed", owner, owner.layer, names["inputs"], names["mask"])
