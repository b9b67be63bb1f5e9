"""Specs of layer normalization."""

from typing import Any

import numpy as np
from hypothesis.extra.numpy import array_shapes

from layers_specs import Array, Hard, Kit, Layer, Shape, Weight, Weights, choice, spec
from layers_specs.normalization._axes import (
    BAD_AXES,
    BAD_EPSILONS,
    Axis,
    any_axes,
    normalized_sizes,
    sorted_axes,
)


def _normalize(
    x: Array, gamma: Array | None, beta: Array | None, axis: Axis, epsilon: float, real: Array
) -> Array:
    axes = sorted_axes(axis, x.ndim)
    others = tuple(a for a in range(x.ndim) if a not in axes)
    count = np.maximum(real.sum(axes, keepdims=True), 1)
    mean = np.where(real, x, 0).sum(axes, keepdims=True) / count
    with np.errstate(over="ignore"):
        variance = np.where(real, (x - mean) ** 2, 0).sum(axes, keepdims=True) / count
    y = (x - mean) / np.sqrt(np.where(np.isinf(variance), np.nan, variance) + epsilon)
    if gamma is not None:
        y = y * np.expand_dims(gamma, others)
    if beta is not None:
        y = y + np.expand_dims(beta, others)
    return y


def _around_a_million(rng: np.random.Generator, shape: Shape) -> Array:
    return 1e6 + rng.normal(size=shape)


def _under_channels_first(shape: Shape, mask_shape: Shape, axis: Axis = 1) -> Any:
    def trigger(LayerNorm: Any, kit: Kit) -> None:
        with kit.channels_first():
            LayerNorm(axis)(np.ones(shape), mask=np.ones(mask_shape, bool))

    return trigger


def _meet_an_unknown_size(layer_norm: Any, kit: Kit) -> None:
    kit.traced(lambda x: layer_norm(x, np.ones(3)), [2, None])(kit.ops.ones((2, 1)))


@spec(
    cases={
        "dims": array_shapes(min_dims=1, max_dims=4, max_side=5),
        "axis": lambda dims: any_axes(len(dims), lowest=0),
        "normalized": normalized_sizes,
        "epsilon": choice(1e-6, 1e-3, 0.5),
    },
    raises={
        "`epsilon` is negative": BAD_EPSILONS,
        "`axis` is empty": [
            *BAD_AXES,
            *({"dims": (2, 3), "axis": axis, "normalized": (3,)} for axis in [2, -3, (1, -1)]),
        ],
        "turns out": [
            _meet_an_unknown_size,
            lambda layer_norm, kit: layer_norm(kit.ragged([[1.0, 2.0], [3.0]]), np.ones(2)),
            lambda layer_norm, kit: layer_norm(kit.ragged([[1.0, 2.0], [3.0]]), None, np.ones(2)),
        ],
        "`gamma` or `beta`": [
            {"dims": (2, 3), "axis": -1, "gamma": np.ones(1)},
            {"dims": (2, 3), "axis": -1, "beta": np.ones((2, 3))},
        ],
    },
    hard={
        "within 1e-3 at a mean of 1e6": Hard(
            {"dims": choice((3, 64), (2, 768)), "axis": -1, "x": _around_a_million}, atol=1e-3
        )
    },
)
def layer_norm(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
) -> Array:
    """Normalizes `x` to zero mean and unit variance along `axis`.

    `y = (x - mean) / sqrt(variance + epsilon) * gamma + beta`

    The variance is the biased one. Statistics are computed in at least float32, and in float32
    the result is within 1e-3 at a mean of 1e6 and unit spread. A variance that overflows gives NaN.

    Args:
        x: `Float[*dims]`. The values to normalize. It may be ragged, and then so are the outputs.
        gamma: `Float[*normalized]`. The scale: one entry for each position along `axis`, with
            the axes in ascending order. `None` means 1.
        beta: `Float[*normalized]`. The offset. `None` means 0.
        axis: The axis or axes that share a mean and a variance.
        epsilon: Added to the variance. Keras's default is 1e-3.

    Returns:
        `Float[*dims]`, in the dtype of `x`.

    Raises:
        ValueError: If `epsilon` is negative or not finite.
        ValueError: If `axis` is empty, repeats an axis or names one that `x` does not have.
        ValueError: If `gamma` or `beta` does not have the shape of the normalized axes.
        InvalidArgumentError: If a normalized axis of unknown size turns out not to fit them.

    Examples:
        >>> layer_norm([[1.0, 3.0]])
        [[-1.000, 1.000]]
        >>> layer_norm([[1.0, 3.0]], gamma=[2.0, 2.0], beta=[0.0, 10.0])
        [[-2.000, 12.000]]
        >>> layer_norm(np.array([[1, 3], [2, 7]]), axis=0.0, epsilon=0)
        [[-1.000000, -1.000000], [1.000000, 1.000000]]
        >>> layer_norm([[1.0], [3.0]], axis=np.arange(2))
        [[-1.000], [1.000]]
        >>> np.isnan(layer_norm(np.array([[1e200, -1e200]])))
        [[True, True]]

    References:
        Ba, Kiros and Hinton, 2016, "Layer Normalization", arXiv:1607.06450.
    """
    return _normalize(x, gamma, beta, axis, epsilon, np.ones(x.shape, bool))


@spec(
    cases={
        "axis": lambda positions: any_axes(len(positions) + 2, lowest=1),
        "epsilon": choice(1e-6, 1e-3, 0.5),
        "center": choice(True, False),
        "scale": choice(True, False),
    },
    raises={
        "`epsilon` is negative": BAD_EPSILONS,
        "`axis` is empty": BAD_AXES,
        "`center` or `scale`": [{"center": "false"}, {"scale": None}],
        "`mask` does not match": [
            lambda LayerNorm: LayerNorm()(np.ones((2, 3, 4)), mask=np.ones((2, 5), bool)),
            lambda LayerNorm: LayerNorm(1)(np.ones((2, 3, 4)), mask=np.ones((2, 4), bool)),
            _under_channels_first((2, 3, 3), (2, 3)),
            _under_channels_first((1, 2, 2, 2), (1, 2, 2), axis=(1, 3)),
        ],
    },
    accepts={
        "could be of either": [
            _under_channels_first((2, 3, 3), (2, 1, 3)),
            _under_channels_first((2, 3, 3), (2, 3, 1)),
            _under_channels_first((2, 3, 4), (2, 3)),
            _under_channels_first((2, 3, 3), (2, 3), axis=2),
            _under_channels_first((3, 3), (3,)),
            _under_channels_first((2, 3, 3, 3), (2, 1, 3)),
        ]
    },
    hard={
        "within 1e-3 at a mean of 1e6": Hard(
            {"depth": choice(64, 768), "axis": -1, "inputs": _around_a_million}, atol=1e-3
        )
    },
)
class LayerNorm(Layer):
    """Normalizes each example to zero mean and unit variance, then scales and shifts it.

    `y = (x - mean) / sqrt(variance + epsilon) * gamma + beta`

    Statistics are computed in at least float32, from the inputs as they arrive, and in float32
    the result is within 1e-3 at a mean of 1e6 and unit spread. The weights, `gamma` (ones) then
    `beta` (zeros), are interchangeable with those of `keras.layers.LayerNormalization`.

    Args:
        axis: The axis or axes that share a mean and a variance. Their sizes must be known.
        epsilon: Added to the variance. Keras's default is 1e-3.
        center: Whether to add `beta`.
        scale: Whether to multiply by `gamma`.

    Call arguments:
        inputs: `Float[batch *positions depth]`. It may be ragged, and then so are the outputs.
        mask: `Bool[batch *positions]`. Masked positions stay out of the statistics, and the mask is
            passed on. It describes the leading axes, so for channels-first inputs pass
            `mask[:, None]`. With Keras set to `channels_first`, a mask that could be of either
            layout is refused.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `epsilon` is negative or not finite.
        ValueError: If `axis` is empty, repeats an axis or names one that the inputs do not have.
        ValueError: If `center` or `scale` is neither true nor false.
        ValueError: If `mask` does not match the leading axes of the inputs.

    Examples:
        >>> LayerNorm()(np.array([[1.0, 3.0], [10.0, -10.0]]))
        [[-1.000, 1.000], [1.000, -1.000]]
        >>> LayerNorm(axis=1)(np.array([[[1.0], [3.0], [99.0]]]), mask=np.array([[1, 1, 0]]))[0, :2]
        [[-1.000], [1.000]]

    References:
        Ba, Kiros and Hinton, 2016, "Layer Normalization", arXiv:1607.06450.
    """

    axis: Axis = -1
    epsilon: float = 1e-6
    center: bool = True
    scale: bool = True

    def weights(self, input_shape: Shape) -> list[Weight]:
        shape = normalized_sizes(input_shape, self.axis)
        gamma = [Weight("gamma", shape, "ones")] if self.scale else []
        beta = [Weight("beta", shape, "zeros")] if self.center else []
        return gamma + beta

    def call(self, inputs: Array, weights: Weights, mask: Array | None) -> Array:
        real = np.broadcast_to(True if mask is None else mask[..., None], inputs.shape)
        gamma, beta = weights.get("gamma"), weights.get("beta")
        return _normalize(inputs, gamma, beta, self.axis, self.epsilon, real)
