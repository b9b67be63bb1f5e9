"""Times `LayerNorm` against Keras's `LayerNormalization`."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

import layers_lib as ll
from benchmarks import timing

SHAPES = [(32, 256, 768), (64, 32, 32, 64)]


def of_norms(name: str, shape: Sequence[int], ours: Any, peer: Any) -> timing.Case:
    """Gives two norms the same random `gamma` and `beta`."""
    rng = np.random.default_rng(0)
    weights = list(rng.normal(size=(2, shape[-1])))
    for layer in (ours, peer):
        layer.build(shape)
        layer.set_weights(weights)
    return timing.Case(name, ours, peer, [rng.standard_normal(shape, np.float32)])


def case(shape: Sequence[int]) -> timing.Case:
    peer = keras.layers.LayerNormalization(epsilon=1e-6)
    return of_norms("x".join(map(str, shape)), shape, ll.LayerNorm(), peer)


def cases() -> Iterator[timing.Case]:
    for known in map(case, SHAPES):
        yield from (known, known.with_sizes_unknown())


if __name__ == "__main__":
    timing.run(lambda: timing.compare(cases()))
