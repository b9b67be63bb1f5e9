"""The loops that are calling a layer, of which neither Keras nor its backend tells it."""

import dataclasses
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import keras

from layers_lib._backends.private_keras.lookup import MovedError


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


def loops_over_one_batch(maps: Mapping[str, Any], while_loop: Any) -> list[Loop]:
    """Returns the loops around the caller, from the inside out.

    Args:
        maps: The backend's functions that map over an axis, by name.
        while_loop: Its loop. Outside a layer's call, that runs over batches and does not count.
    """
    maps = {"keras.layers.RNN": keras.layers.RNN.call, **maps}
    names = {_code(function): name for name, function in maps.items()}
    distributed = _code(keras.layers.TimeDistributed.call)
    loop_code, layer_call = _code(while_loop), _code(keras.Layer.__call__)
    loops: list[Loop] = []
    in_while_loop = False
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code is distributed:
            if loops and loops[-1].name == "vectorized_map":  # Its way over an unknown length.
                loops.pop()
            loops.append(_time_distributed(frame.f_locals))
        elif frame.f_code in names:
            loops.append(Loop(names[frame.f_code]))
        elif frame.f_code is loop_code:
            in_while_loop = True
        elif frame.f_code is layer_call and in_while_loop:
            return [*loops, Loop(while_loop.__name__)]
    return loops


def _code(function: Any) -> Any:
    return inspect.unwrap(function).__code__


def _time_distributed(names: dict[str, Any]) -> Loop:
    if not {"inputs", "mask"} <= names.keys():
        raise MovedError("TimeDistributed.call.inputs")
    owner = names["self"]
    return Loop("TimeDistributed", owner, owner.layer, names["inputs"], names["mask"])
