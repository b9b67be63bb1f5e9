"""Times `LayerNorm` against Keras's `LayerNormalization`."""

from collections.abc import Iterator

import keras
import numpy as np

import layers_lib as ll
from benchmarks import timing

SHAPES = [(32, 256, 768), (64, 32, 32, 64)]


def cases() -> Iterator[timing.Case]:
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        ours, peer = ll.LayerNorm(), keras.layers.LayerNormalization(epsilon=1e-6)
        weights = list(rng.normal(size=(2, shape[-1])))
        for layer in (ours, peer):
            layer.build(shape)
            layer.set_weights(weights)
        inputs = [rng.normal(size=shape).astype(np.float32)]
        name = "x".join(map(str, shape))
        yield timing.Case(name, ours, peer, inputs)
        yield timing.Case(f"{name}, sizes unknown", ours, peer, inputs, unknown_axes=(0, 1))


def main() -> None:
    timing.compare(cases(), peer="Keras")


if __name__ == "__main__":
    timing.run(main)
