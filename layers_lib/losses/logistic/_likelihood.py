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
import tensorflow as tf

from layers_lib import _blockwise, _gradients, _private
from layers_lib.losses.logistic._grid import place
from layers_lib.losses.logistic._mixture import Mixture, locate, pairs_into

# How far the outer edges of the lowest and highest bins are moved. Infinity would give `0 * inf`.
_FAR = 1e37
# To float64 precision, the last factor is `2r` below this range of `r` and 1 above it.
_MIN_RADIUS, _MAX_RADIUS = 1e-14, 20.0
# The sigmoid is 0 here in every dtype. Far below, LiteRT's is NaN.
_SIGMOID_FLOOR = -1000.0
_BLOCK_ELEMENTS = 2**18
_FEWEST_ELEMENTS_IN_BLOCKS = 2**20  # Within XLA.


def negative_log_likelihood(level: Any, parameters: Any, mixture: Mixture, wide: tf.DType) -> Any:
    """Scores `[positions, channels]` levels under `[positions, parameters]`, in the dtype `wide`.

    A level of -1 gives NaN.
    """
    kernel = _Kernel(
        mixture.layout, mixture.grid.top, mixture.floor, wide, _blockwise.is_cpu_host()
    )
    if kernel.on_cpu:  # An accelerator moves fewer bytes if they are transposed before the cast.
        parameters = tf.cast(parameters, wide)

    def tuned(parameters: Any) -> tuple[Any, _gradients.Backward]:
        rows = [parameters, level]
        # A size that is unknown here may depend on data, and XLA cannot loop over that.
        is_large = (parameters.shape.num_elements() or 0) >= _FEWEST_ELEMENTS_IN_BLOCKS
        if _blockwise.can_help():
            (loss, jacobian), _ = _blockwise.run(kernel, rows, [], _BLOCK_ELEMENTS)
        elif is_large and kernel.on_cpu and _private.in_xla_context():
            loss, jacobian = _blockwise.run_within_xla(kernel, rows, _BLOCK_ELEMENTS)
        else:
            loss, backward = kernel.score(parameters, level)
            return loss, lambda d_loss: [backward(d_loss)]
        return tf.reshape(loss, [-1]), lambda d_loss: [jacobian * d_loss[:, None]]

    return _gradients.with_derived_gradient(lambda p: kernel.score(p, level)[0], tuned, parameters)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """Equal kernels share one compilation."""

    layout: str
    top: int
    floor: float
    wide: tf.DType
    on_cpu: bool

    def score(self, parameters: Any, level: Any) -> tuple[Any, Callable[[Any], Any]]:
        """Returns each position's loss, and a function from its cotangent to its gradient."""
        channels, half_bin = level.shape[1], 1 / self.top
        columns = locate(self.layout, parameters.shape[1], channels)
        logits, means, raw_log_scales, raw_coefficients = (
            tf.cast(x, self.wide) for x in _gather_columns(parameters, columns)
        )
        coarse, fine = place(level, self.top, self.wide)
        places = tf.concat([coarse, tf.where(level >= 0, fine, math.nan)], 1)
        coarse, fine = _gather_columns(places, np.arange(2 * channels).reshape(2, channels, 1))
        x = coarse + fine
        past_top, past_bottom = (tf.cast(tf.equal(coarse, end), x.dtype) * _FAR for end in (1, -1))

        distance = coarse - means
        if channels > 1:
            coefficients = tf.tanh(raw_coefficients)
            shifts = [_sum(coefficients[pairs_into(c)] * x[:c]) for c in range(1, channels)]
            distance -= self._after_a_row_of_zeros(shifts)
        log_scales = tf.maximum(raw_log_scales, self.floor)
        inverse_scales = tf.exp(-log_scales)
        a = (distance + (fine + half_bin)) * inverse_scales
        b = (distance + (fine - half_bin)) * inverse_scales
        minus_a, plus_b = -past_top - a, b - past_bottom
        widening = past_top + past_bottom
        radius = tf.clip_by_value(inverse_scales * half_bin + widening, _MIN_RADIUS, _MAX_RADIUS)
        tanh = tf.tanh(radius)
        # A mass is `bounded * exp(-unbounded)`, so that it cannot underflow.
        lesser_a, lesser_b = _lesser_sigmoid(minus_a), _lesser_sigmoid(plus_b)
        bounded = (1 - lesser_a) * (1 - lesser_b) * (2 * tanh) / (1 + tanh)
        too_wide = log_scales - (math.log(half_bin / _MIN_RADIUS) + widening)
        unbounded = tf.nn.relu(minus_a) + tf.nn.relu(plus_b) + tf.nn.relu(too_wide)

        logits -= tf.stop_gradient(tf.reduce_max(logits, 0))
        joint = logits + _sum(tf.math.log(bounded) - unbounded)
        peak = tf.stop_gradient(tf.reduce_max(joint, 0))
        prior, posterior = tf.exp(logits), tf.exp(joint - peak)
        prior_total, posterior_total = tf.reduce_sum(prior, 0), tf.reduce_sum(posterior, 0)

        def backward(d_loss: Any) -> Any:
            share = posterior * (d_loss / posterior_total)
            above = tf.where(minus_a > 0, 1 - lesser_a, lesser_a)
            below = tf.where(plus_b > 0, 1 - lesser_b, lesser_b)
            d_means = (above - below) * inverse_scales * share
            d_log_scales = (above * a - below * b + (radius / tanh - radius)) * share
            d_log_scales = tf.where(
                raw_log_scales < self.floor, tf.zeros((), x.dtype), d_log_scales
            )
            blocks = [(prior * (d_loss / prior_total) - share)[None], d_means, d_log_scales]
            if channels > 1:
                d_shifts = tf.concat([d_means[c] * x[:c] for c in range(1, channels)], 0)
                blocks.append(d_shifts * (1 - tf.square(coefficients)))
            rows = tf.reshape(tf.concat(blocks, 0), [parameters.shape[1], tf.shape(parameters)[0]])
            targets = np.concatenate([indices.ravel() for indices in columns])
            if not self.on_cpu:
                return tf.transpose(tf.gather(tf.cast(rows, parameters.dtype), np.argsort(targets)))
            # A scatter: XLA would fuse a gather, and all of the above, into one unvectorized loop.
            return tf.transpose(tf.math.unsorted_segment_sum(rows, targets, len(targets)))

        return tf.math.log(prior_total / posterior_total) - peak, backward

    def _after_a_row_of_zeros(self, rows: list[Any]) -> Any:
        if self.on_cpu:
            return tf.stack([tf.zeros_like(rows[0]), *rows])
        # A GPU would store the stack, and once for each use.
        margins = ([[1 + i, len(rows) - 1 - i], [0, 0], [0, 0]] for i in range(len(rows)))
        return tf.add_n([tf.pad(row[None], m) for row, m in zip(rows, margins, strict=True)])

    def __call__(self, parameters: Any, level: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """Returns each position's loss and gradient, in one pass while they are in the cache."""
        loss, backward = self.score(parameters, level)
        return [loss[:, None], backward(1.0)], []


def _gather_columns(matrix: Any, groups: Any) -> list[Any]:
    rows = tf.transpose(matrix)
    return [tf.gather(rows, indices) for indices in groups]


def _sum(rows: Any) -> Any:
    if rows.shape[0] > 4:
        return tf.reduce_sum(rows, 0)
    # XLA fuses additions better than a reduction. Not `tf.unstack`: its gradient here would stack
    # copies of one tensor, which the graph optimizer rewrites wrongly.
    return tf.add_n([rows[i] for i in range(rows.shape[0])])


def _lesser_sigmoid(z: Any) -> Any:
    # Not `abs`: at 0, its gradient would not complete that of `relu`.
    return tf.sigmoid(tf.maximum(tf.minimum(z, -z), _SIGMOID_FLOOR))
