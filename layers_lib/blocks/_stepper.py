"""Decoding through a block's parts."""

from typing import Any

from layers_lib.convolution._decoding import states_of


class Stepper:
    """Steps a block's parts in turn, each from its own entry of `state`."""

    def __init__(self, state: Any, count: int, mask: Any) -> None:
        self._before, self._mask = states_of(state, count), mask
        self.after: tuple[Any, ...] = ()

    def __call__(self, part: Any, x: Any) -> Any:
        y, state = part.step(x, self._before[len(self.after)], mask=self._mask)
        self.after += (state,)
        return y
