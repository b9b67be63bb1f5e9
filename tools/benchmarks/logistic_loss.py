"""Times `discretized_mix_logistic_loss` against the formula that PixelCNN++ made usual."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

import layers_lib as ll
from benchmarks import timing
from benchmarks.peers import COMPONENTS, usual_logistic_loss

SHAPE = 32, 32, 32, 3


def case(shape: Sequence[int], layout: str) -> timing.Case:
    rng = np.random.default_rng(0)
    size = ll.mix_logistic_parameter_count(COMPONENTS, shape[-1])
    inputs = [
        rng.integers(256, size=shape, dtype=np.int32),
        rng.normal(size=(*shape[:-1], size)).astype(np.float32),
    ]
    return timing.Case(
        layout,
        functools.partial(ll.discretized_mix_logistic_loss, layout=layout),
        functools.partial(usual_logistic_loss, layout=layout),
        inputs,
        tolerance=1e-3,  # The peer subtracts nearly equal sigmoids in float32.
    )


def cases() -> Iterator[timing.Case]:
    yield from (case(SHAPE, layout) for layout in ("t2t", "pixelcnn++"))
    yield case(SHAPE, "t2t").with_sizes_unknown()


if __name__ == "__main__":
    timing.run(lambda: timing.compare(cases()))
