"""The law that a wrapper keeps no activations of its blocks for the backward pass."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from layers_conform.frameworks.keras.laws import probes
from layers_conform.trial import Trial

SHAPE = (4096, 4)
LARGEST_SHARE = 0.3  # Recomputing one block of eight at a time needs about 0.2.
TOO_MUCH = "It needs too large a share of the plain memory."
_FEWEST_BLOCKS = 8


def keeps_no_activations(trial: Trial) -> None:
    chains = [Chain(trial, wrapped=wrapped) for wrapped in (False, True)]
    with keras.StatelessScope() if trial.framework.is_pure else contextlib.nullcontext():
        plain, wrapped = (trial.framework.bytes_kept(chain, ops.ones(SHAPE)) for chain in chains)
    # Between the passes, one block's activations would be an eighth.
    trial.within(TOO_MUCH, wrapped / plain, LARGEST_SHARE / 3)


class Chain:
    """The target, or the spec's plain composition, several times in a row."""

    def __init__(
        self, trial: Trial, *, wrapped: bool, on_activation: Callable[[Any], None] = lambda x: None
    ) -> None:
        trial.case = f"a chain of {_FEWEST_BLOCKS} or more wide blocks, on {list(SHAPE)}"
        trial.cases += wrapped
        self.blocks: list[Any] = []
        self._links: list[Callable[..., Any]] = []

        def new_block() -> Any:
            self.blocks.append(probes.WideBlock(trial.seed + len(self.blocks), on_activation))
            return self.blocks[-1]

        while len(self.blocks) < _FEWEST_BLOCKS:
            self._links.append(probes.around_probes(trial, new_block, wrapped=wrapped))
        self(ops.zeros(SHAPE))

    def __call__(self, x: Any) -> Any:
        for link in self._links:
            x = link(x, training=True)
        return ops.sum(x**2)
