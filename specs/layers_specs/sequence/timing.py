"""Specs of the sinusoidal timing signal."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Hard, Layer, Shape, choice, spec

_TIMESCALES = {"min_timescale": choice(1.0, 2, 0.5), "max_timescale": choice(1e4, 50, 2.0)}
_BAD_TIMESCALES: list[dict[str, Any]] = [
    {"min_timescale": 0.0},
    {"min_timescale": 3.0, "max_timescale": 2.0},
    {"max_timescale": float("inf")},
]


def _far(rng: np.random.Generator, shape: Shape) -> Array:
    return np.asarray(rng.integers(-(5 * 10**8), 5 * 10**8, shape) >> rng.integers(0, 16, shape))


@spec(
    cases={
        "depth": choice(2, 3, 4, 7, 16.0),
        "positions": lambda rng, shape: rng.normal(size=shape) * 3,
        **_TIMESCALES,
    },
    raises={
        "`depth` is not": [{"depth": 1}, {"depth": 2.5}],
        "must be finite": _BAD_TIMESCALES,
    },
    hard={"right to 2e-6": Hard({"positions": _far, "leading": (9,), "depth": 16}, atol=2e-6)},
    wide_output=True,
)
def timing_signal(
    positions: Array, depth: int, *, min_timescale: float = 1.0, max_timescale: float = 1e4
) -> Array:
    """Encodes positions as sinusoids, at timescales in geometric progression.

    `signal = concatenate([sin(positions / timescales), cos(positions / timescales)])`

    There are `depth // 2` timescales, from `min_timescale` to `max_timescale` inclusive; a single
    one is `min_timescale`. An odd `depth` adds a last channel of zeros. This is Tensor2Tensor's
    layout: the paper interleaves sines and cosines, and stops one step short of `max_timescale`.

    At whole positions up to a billion times `min_timescale`, the values are right to 2e-6. The
    plain formula in float32 is off by 0.01 before a million. No float64 op is needed for this.

    Args:
        positions: `Float[*leading]`, or integers, which stay exact where floats do not: float32
            skips whole numbers beyond 2^24, and bfloat16 beyond 256. They may be negative or
            fractional.
        depth: The number of channels.
        min_timescale: The shortest timescale. A wavelength is 2π timescales.
        max_timescale: The longest timescale.

    Returns:
        `Float[*leading {depth}]`, in float32, or in float64 if `positions` is.

    Raises:
        ValueError: If `depth` is not a whole number of at least 2.
        ValueError: Unless `0 < min_timescale <= max_timescale`. Both must be finite.

    Examples:
        >>> timing_signal([0, 1], 5, max_timescale=10)
        [[0.0000, 0.0000, 1.0000, 1.0000, 0.0000], [0.8415, 0.0998, 0.5403, 0.9950, 0.0000]]
        >>> timing_signal(1, 2, min_timescale=2)
        [0.47943, 0.87758]
        >>> timing_signal(10**9 + 1, 2)
        [0.99998, -0.00660]

    References:
        Vaswani et al., 2017, "Attention Is All You Need", arXiv:1706.03762.
    """
    timescales = np.geomspace(min_timescale, max_timescale, int(depth) // 2)
    angles = np.asarray(positions)[..., None] / timescales
    spare = np.zeros((*angles.shape[:-1], int(depth) % 2))
    return np.concatenate([np.sin(angles), np.cos(angles), spare], axis=-1)


def _offsets(kind: str | None, rng: np.random.Generator, shape: Shape) -> Array | None:
    if kind is None:
        return None
    return np.asarray(rng.uniform(-4, 8, shape), kind)


_KINDS = choice(None, "int32", "int64", "float32")


@spec(
    cases={
        "depth": st.integers(2, 9),
        "position_kind": _KINDS,
        "start_kind": _KINDS,
        "positions": lambda position_kind, rng, shape: _offsets(position_kind, rng, shape),
        "start": lambda start_kind, rng, shape: _offsets(start_kind, rng, shape),
        **_TIMESCALES,
    },
    raises={
        "must be finite": _BAD_TIMESCALES,
        "`inputs` is not": [
            {"depth": 1},
            lambda AddTimingSignal: AddTimingSignal()(np.ones((2, 4))),
        ],
        "`positions` or `start` does not": [
            lambda AddTimingSignal: AddTimingSignal()(
                np.ones((2, 3, 4)), positions=np.zeros((2, 1))
            ),
            lambda AddTimingSignal: AddTimingSignal()(
                np.ones((1, 3, 4)), positions=np.zeros((2, 3))
            ),
            lambda AddTimingSignal: AddTimingSignal()(np.ones((2, 3, 4)), start=np.zeros(3)),
        ],
    },
    hard={
        "as accurate as `timing_signal`": Hard(
            {"positions": _far, "start": None, "depth": 16}, atol=2e-6
        ),
        "for decoding": Hard({"positions": None, "start": _far, "depth": 16}, atol=2e-6),
    },
    causal=True,
)
class AddTimingSignal(Layer):
    """Adds a `timing_signal` to a sequence, so that attention can tell its steps apart.

    `y = x + timing_signal(start + positions, depth)`

    It has no weights and no longest length. It is as accurate as `timing_signal` in every policy:
    only the sum is rounded to the compute dtype. Pass integer positions where you can, since an
    enclosing layer may round floats to its own compute dtype.

    Args:
        min_timescale: The shortest timescale.
        max_timescale: The longest timescale.

    Call arguments:
        inputs: `Float[batch time depth]`. The sequence. It may be ragged, and then so are the
            outputs and any `positions`.
        positions: `Num[#batch time]`, or `[time]`. Each step's position, as for packed or
            irregular sequences. `None` means 0, 1, 2 and so on, masked steps included.
        start: `Num[#batch]`, or one number. It is added to the positions: for decoding, the number
            of steps that came before these. `None` means 0.
        mask: `Bool[batch time]`. It is passed on.

    Returns:
        `Float[batch time depth]`, in the layer's compute dtype.

    Raises:
        ValueError: Unless `0 < min_timescale <= max_timescale`. Both must be finite.
        ValueError: If `inputs` is not a batch of sequences with a known depth of at least 2.
        ValueError: If `positions` or `start` does not fit the batch and its length.

    Examples:
        >>> AddTimingSignal()(np.ones((1, 3, 2)))
        [[[1.0000, 2.0000], [1.8415, 1.5403], [1.9093, 0.5839]]]
        >>> AddTimingSignal()(np.ones((1, 1, 2)), start=2)
        [[[1.9093, 0.5839]]]
        >>> AddTimingSignal()(np.ones((1, 2, 2)), positions=np.array([2, 0]))
        [[[1.9093, 0.5839], [1.0000, 2.0000]]]

    References:
        Vaswani et al., 2017, "Attention Is All You Need", arXiv:1706.03762.
    """

    _: KW_ONLY
    min_timescale: float = 1.0
    max_timescale: float = 1e4

    def call(
        self, inputs: Array, positions: Array | None = None, start: Array | None = None
    ) -> Array:
        _, time, depth = inputs.shape
        steps = np.arange(time) if positions is None else positions
        steps = steps + np.reshape(0 if start is None else start, (-1, 1))
        return inputs + timing_signal(steps, depth, **vars(self))
