"""The exact negative log-likelihood and its gradient.

With `a` and `b` the standardized upper and lower edges of a level's bin, and `r = (a - b) / 2`:

    sigmoid(a) - sigmoid(b) = sigmoid(a) * sigmoid(-b) * 2 tanh(r) / (1 + tanh(r))

No factor is a difference of nearly equal numbers. Tensors are `[channels, components, positions]`:
with the long axis last, every operation vectorizes and sums over the others add whole rows.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from layers_lib._backends import specialized
from layers_lib._core.tensors import constant, exact_sum, largest
from layers_lib.losses._logistic_grid import place
from layers_lib.losses.logistic_mixture import Columns, Mixture, locate, pairs_into, split

# How far the outer edges of the lowest and highest bins are moved. Infinity would give `0 * inf`.
_FAR = 1e37
# To float64 precision, the last factor is `2r` below this range of `r` and 1 above it.
_MIN_RADIUS, _MAX_RADIUS = 1e-14, 20.0
# The sigmoid is 0 here in every dtype. Far below, LiteRT's is NaN.
_SIGMOID_FLOOR = -1000.0


def negative_log_likelihood(level: Any, parameters: Any, mixture: Mixture, wide: str) -> Any:
    """Scores `[positions, channels]` levels under `[positions, parameters]`, in the dtype `wide`.

    A level of -1 gives NaN.
    """
    return scores(_Kernel(mixture.layout, mixture.grid.top, mixture.floor, wide), parameters, level)


@specialized("logistic")
def scores(kernel: "_Kernel", parameters: Any, level: Any) -> Any:
    """A backend's version uses the derived gradient, on blocks of rows that fit the cache."""
    return kernel.score(parameters, level)[0]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """Equal kernels share one compilation. `on_cpu` chooses the ops that XLA runs best there."""

    layout: str
    top: int
    floor: float
    wide: str
    on_cpu: bool = False
    far: float = _FAR
    radii: tuple[float, float] = _MIN_RADIUS, _MAX_RADIUS

    def split(self, rows: Any, channels: int) -> Columns:
        return split(self.layout, rows, channels)

    def places(self, level: Any) -> tuple[Any, Any]:
        """Returns each level's place in two terms, the second NaN for a level of -1."""
        coarse, fine = place(level, self.top, self.wide)
        return coarse, ops.where(level >= 0, fine, math.nan)

    def score(self, parameters: Any, level: Any) -> tuple[Any, Callable[[Any], Any]]:
        """Returns each position's loss, and a function from its cotangent to its gradient."""
        channels, half_bin = level.shape[1], 1 / self.top
        columns = locate(self.layout, parameters.shape[1], channels)
        logits, means, raw_log_scales, raw_coefficients = (
            ops.cast(x, self.wide) for x in _gather_columns(parameters, columns)
        )
        places = ops.concatenate(self.places(level), 1)
        coarse, fine = _gather_columns(places, np.arange(2 * channels).reshape(2, channels, 1))
        x = coarse + fine
        past_top, past_bottom = (ops.cast(coarse == end, x.dtype) * _FAR for end in (1, -1))

        distance = coarse - means
        if channels > 1:
            coefficients = ops.tanh(raw_coefficients)
            shifts = [_sum(coefficients[pairs_into(c)] * x[:c]) for c in range(1, channels)]
            distance = distance - self._after_a_row_of_zeros(shifts)
        is_floored = raw_log_scales < self.floor
        log_scales = ops.where(is_floored, constant(self.floor, self.wide), raw_log_scales)
        inverse_scales = ops.exp(-log_scales)
        a = (distance + (fine + half_bin)) * inverse_scales
        b = (distance + (fine - half_bin)) * inverse_scales
        minus_a, plus_b = -past_top - a, b - past_bottom
        widening = past_top + past_bottom
        limits = (constant(limit, self.wide) for limit in (_MIN_RADIUS, _MAX_RADIUS))
        radius = ops.clip(inverse_scales * half_bin + widening, *limits)
        tanh = ops.tanh(radius)
        # A mass is `bounded * exp(-unbounded)`, so that it cannot underflow.
        lesser_a, lesser_b = _lesser_sigmoid(minus_a), _lesser_sigmoid(plus_b)
        bounded = (1 - lesser_a) * (1 - lesser_b) * (2 * tanh) / (1 + tanh)
        too_wide = log_scales - (math.log(half_bin / _MIN_RADIUS) + widening)
        unbounded = ops.relu(minus_a) + ops.relu(plus_b) + ops.relu(too_wide)

        logits = logits - ops.stop_gradient(largest(logits, 0))
        joint = logits + _sum(ops.log(bounded) - unbounded)
        peak = ops.stop_gradient(largest(joint, 0))
        prior, posterior = ops.exp(logits), ops.exp(joint - peak)
        prior_total, posterior_total = ops.sum(prior, 0), ops.sum(posterior, 0)

        def backward(d_loss: Any) -> Any:
            share = posterior * (d_loss / posterior_total)
            above = ops.where(minus_a > 0, 1 - lesser_a, lesser_a)
            below = ops.where(plus_b > 0, 1 - lesser_b, lesser_b)
            d_means = (above - below) * inverse_scales * share
            d_log_scales = (above * a - below * b + (radius / tanh - radius)) * share
            d_log_scales = ops.where(is_floored, 0, d_log_scales)
            blocks = [(prior * (d_loss / prior_total) - share)[None], d_means, d_log_scales]
            if channels > 1:
                d_shifts = ops.concatenate([d_means[c] * x[:c] for c in range(1, channels)], 0)
                blocks.append(d_shifts * (1 - ops.square(coefficients)))
            rows = ops.reshape(
                ops.concatenate(blocks, 0), [parameters.shape[1], ops.shape(parameters)[0]]
            )
            targets = np.concatenate([indices.ravel() for indices in columns])
            if not self.on_cpu:
                return ops.transpose(
                    ops.take(ops.cast(rows, parameters.dtype), np.argsort(targets), axis=0)
                )
            # A scatter: XLA would fuse a gather, and all of the above, into one unvectorized loop.
            return ops.transpose(ops.segment_sum(rows, targets, len(targets)))

        return ops.log(prior_total / posterior_total) - peak, backward

    def _after_a_row_of_zeros(self, rows: list[Any]) -> Any:
        if self.on_cpu:
            return ops.stack([ops.zeros_like(rows[0]), *rows])
        # A GPU would store the stack, and once for each use.
        margins = ([[1 + i, len(rows) - 1 - i], [0, 0], [0, 0]] for i in range(len(rows)))
        return exact_sum([ops.pad(row[None], m) for row, m in zip(rows, margins, strict=True)])

    def __call__(self, parameters: Any, level: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """Returns each position's loss and gradient, in one pass while they are in the cache."""
        loss, backward = self.score(parameters, level)
        return [loss[:, None], backward(1.0)], []


def _gather_columns(matrix: Any, groups: Any) -> list[Any]:
    rows = ops.transpose(matrix)
    return [ops.take(rows, indices, axis=0) for indices in groups]


def _sum(rows: Any) -> Any:
    if rows.shape[0] > 4:
        return ops.sum(rows, 0)
    # XLA fuses additions better than a reduction. Not `unstack`: its gradient here would stack
    # copies of one tensor, which TensorFlow's graph optimizer rewrites wrongly.
    return exact_sum([rows[i] for i in range(rows.shape[0])])


def _lesser_sigmoid(z: Any) -> Any:
    # Not `abs` or `minimum`: at 0, their gradients would not complete that of `relu`.
    return ops.sigmoid(ops.maximum(ops.where(z > 0, -z, z), _SIGMOID_FLOOR))
