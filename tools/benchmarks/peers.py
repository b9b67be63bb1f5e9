"""The plain computations that several benchmarks measure ours against, on any backend."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
from keras import layers, ops

COMPONENTS = 10


class Branch(keras.Layer):
    """Layer norm, a GELU layer four times as wide, any dropout and a projection."""

    def __init__(self, width: int, *, residual: bool, rate: float = 0.0) -> None:
        super().__init__()
        self.residual = residual
        self.norm, self.dropout = layers.LayerNormalization(), rate and layers.Dropout(rate)
        self.up, self.down = layers.Dense(4 * width, "gelu"), layers.Dense(width)
        for part, depth in ((self.norm, width), (self.up, width), (self.down, 4 * width)):
            part.build((None, depth))
        self.built = True

    def call(self, x: Any, training: bool | None = None) -> Any:
        y = self.up(self.norm(x))
        y = self.down(self.dropout(y, training=training) if self.dropout else y)
        return x + y if self.residual else y


def in_turn(blocks: Iterable[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    return functools.partial(functools.reduce, lambda x, block: block(x), [*blocks])


def coupled(pairs: Sequence[Sequence[Any]], x: Any, **keywords: Any) -> Any:
    """What a `ReversibleStack` computes."""
    a, b = ops.split(x, 2, -1)
    for f, g in pairs:
        a = a + f(b, **keywords)
        b = b + g(a, **keywords)
    return ops.concatenate([a, b], -1)


def usual_logistic_loss(levels: Any, parameters: Any, layout: str) -> Any:
    """The difference of two sigmoids, or the density where that is below 1e-5, by autodiff.

    Written from Salimans, Karpathy, Chen and Kingma, 2017, arXiv:1701.05517, for 8-bit RGB.
    """
    x, positions = ops.cast(levels, "float32") / 127.5 - 1, ops.shape(levels)[:-1]
    logits, rest = ops.split(ops.cast(parameters, "float32"), [COMPONENTS], -1)
    if layout == "t2t":
        channel_axis, x = -1, x[..., None, :]
        blocks = ops.unstack(ops.reshape(rest, [*positions, 3, COMPONENTS, 3]), 3, -3)
    else:
        channel_axis, x = -2, x[..., None]
        blocks = ops.split(ops.reshape(rest, [*positions, 3, 3 * COMPONENTS]), 3, -1)
    means, log_scales, coefficients = blocks[0], ops.maximum(blocks[1], -7.0), ops.tanh(blocks[2])

    (red, green, _), m, c = (ops.unstack(t, 3, channel_axis) for t in (x, means, coefficients))
    means = ops.stack([m[0], m[1] + c[0] * red, m[2] + c[1] * red + c[2] * green], channel_axis)

    distance, inverse_scales = x - means, ops.exp(-log_scales)
    upper, lower = (distance + 1 / 255) * inverse_scales, (distance - 1 / 255) * inverse_scales
    middle = distance * inverse_scales
    mass = ops.sigmoid(upper) - ops.sigmoid(lower)
    by_density = middle - log_scales - 2 * ops.softplus(middle) - math.log(127.5)
    log_mass = ops.where(mass > 1e-5, ops.log(ops.maximum(mass, 1e-12)), by_density)
    log_mass = ops.where(x > 0.999, -ops.softplus(lower), log_mass)
    log_mass = ops.where(x < -0.999, upper - ops.softplus(upper), log_mass)
    return -ops.logsumexp(ops.sum(log_mass, channel_axis) + ops.log_softmax(logits), -1)
