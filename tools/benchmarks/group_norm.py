"""Times `GroupNorm` and `InstanceNorm` against Keras's `GroupNormalization`."""

import itertools
from collections.abc import Iterator, Sequence

import keras

import layers_lib as ll
from benchmarks import timing
from benchmarks.layer_norm import of_norms

# Keras asks for instance norm with -1 groups.
SHAPES_AND_GROUPS = [((64, 32, 32, 64), 8), ((16, 1024, 256), 32), ((8, 128, 128, 32), -1)]


def case(shape: Sequence[int], groups: int) -> timing.Case:
    ours = ll.InstanceNorm() if groups == -1 else ll.GroupNorm(groups)
    name = f"{'x'.join(map(str, shape))}, {'instance' if groups == -1 else f'{groups} groups'}"
    return of_norms(name, shape, ours, keras.layers.GroupNormalization(groups, epsilon=1e-5))


def cases() -> Iterator[timing.Case]:
    for known in itertools.starmap(case, SHAPES_AND_GROUPS):
        yield from (known, known.with_sizes_unknown())


if __name__ == "__main__":
    timing.run(lambda: timing.compare(cases()))
