"""Times `GroupNorm` and `InstanceNorm` against Keras's `GroupNormalization`."""

from collections.abc import Iterator

import keras
import numpy as np

import layers_lib as ll
from benchmarks import timing

# Keras asks for instance norm with -1 groups.
SHAPES_AND_GROUPS = [((64, 32, 32, 64), 8), ((16, 1024, 256), 32), ((8, 128, 128, 32), -1)]


def cases() -> Iterator[timing.Case]:
    rng = np.random.default_rng(0)
    for shape, groups in SHAPES_AND_GROUPS:
        ours = ll.InstanceNorm() if groups == -1 else ll.GroupNorm(groups)
        peer = keras.layers.GroupNormalization(groups, epsilon=1e-5)
        weights = list(rng.normal(size=(2, shape[-1])))
        for layer in (ours, peer):
            layer.build(shape)
            layer.set_weights(weights)
        inputs = [rng.normal(size=shape).astype(np.float32)]
        name = f"{'x'.join(map(str, shape))}, {'instance' if groups == -1 else f'{groups} groups'}"
        yield timing.Case(name, ours, peer, inputs)
        yield timing.Case(f"{name}, sizes unknown", ours, peer, inputs, unknown_axes=(0, 1))


def main() -> None:
    timing.compare(cases(), peer="Keras")


if __name__ == "__main__":
    timing.run(main)
