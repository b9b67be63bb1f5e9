"""Specs of root mean square normalization."""

import numpy as np
from hypothesis.extra.numpy import array_shapes

from layers_specs import Array, Layer, Shape, Weight, Weights, choice, spec
from layers_specs.normalization._axes import (
    BAD_AXES,
    BAD_EPSILONS,
    Axis,
    any_axes,
    normalized_sizes,
    sorted_axes,
)


def _normalize(x: Array, gamma: Array | None, axis: Axis, epsilon: float, real: Array) -> Array:
    axes = sorted_axes(axis, x.ndim)
    count = np.maximum(real.sum(axes, keepdims=True), 1)
    with np.errstate(over="ignore"):
        power = np.where(real, x**2, 0).sum(axes, keepdims=True) / count
    y = x / np.sqrt(np.where(np.isinf(power), np.nan, power) + epsilon)
    others = tuple(a for a in range(x.ndim) if a not in axes)
    return y if gamma is None else y * np.expand_dims(gamma, others)


@spec(
    cases={
        "dims": array_shapes(min_dims=1, max_dims=4, max_side=5),
        "axis": lambda dims: any_axes(len(dims), lowest=0),
        "normalized": normalized_sizes,
        "epsilon": choice(1e-6, 1e-3, 0.5),
    },
    raises={
        "`epsilon` is negative": BAD_EPSILONS,
        "`axis` is empty": BAD_AXES,
        "`gamma` does not": {"dims": (2, 3), "axis": -1, "gamma": np.ones(1)},
    },
)
def rms_norm(
    x: Array, gamma: Array | None = None, *, axis: Axis = -1, epsilon: float = 1e-6
) -> Array:
    """Divides `x` by its root mean square along `axis`.

    `y = x / sqrt(mean(x ** 2) + epsilon) * gamma`

    All arithmetic is in at least float32. A mean square that overflows there gives NaN.

    Args:
        x: `Float[*dims]`. The values to normalize. It may be ragged, and then so are the outputs.
        gamma: `Float[*normalized]`. The scale: one entry for each position along `axis`, with
            the axes in ascending order. `None` means 1.
        axis: The axis or axes that share a mean square.
        epsilon: Added to the mean square.

    Returns:
        `Float[*dims]`, in the dtype of `x`.

    Raises:
        ValueError: If `epsilon` is negative or not finite.
        ValueError: If `axis` is empty, repeats an axis or names one that `x` does not have.
        ValueError: If `gamma` does not have the shape of the normalized axes.

    Examples:
        >>> rms_norm([3.0, 4.0], epsilon=0)
        [0.849, 1.131]
        >>> rms_norm([[2.0, -2.0]], gamma=[1.0, 3.0])
        [[1.000, -3.000]]

    References:
        Zhang and Sennrich, 2019, "Root Mean Square Layer Normalization", arXiv:1910.07467.
    """
    return _normalize(x, gamma, axis, epsilon, np.ones(x.shape, bool))


@spec(
    cases={
        "axis": lambda positions: any_axes(len(positions) + 2, lowest=1),
        "epsilon": choice(1e-6, 1e-3, 0.5),
        "scale": choice(True, False),
    },
    raises={
        "`epsilon` is negative": BAD_EPSILONS,
        "`axis` is empty": BAD_AXES,
        "`scale` is neither": {"scale": "false"},
        "`mask` does not match": lambda RMSNorm: RMSNorm()(
            np.ones((2, 3, 4)), mask=np.ones((2, 5), bool)
        ),
    },
)
class RMSNorm(Layer):
    """Divides each example by its root mean square, then scales it.

    `y = x / sqrt(mean(x ** 2) + epsilon) * gamma`

    All arithmetic is in at least float32, from the inputs as they arrive. The one weight is
    `gamma` (ones).

    Args:
        axis: The axis or axes that share a mean square. Their sizes must be known.
        epsilon: Added to the mean square.
        scale: Whether to multiply by `gamma`.

    Call arguments:
        inputs: `Float[batch *positions depth]`. It may be ragged, and then so are the outputs.
        mask: `Bool[batch *positions]`. As in `LayerNorm`: masked positions stay out of the mean,
            and the mask is passed on.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `epsilon` is negative or not finite.
        ValueError: If `axis` is empty, repeats an axis or names one that the inputs do not have.
        ValueError: If `scale` is neither true nor false.
        ValueError: If `mask` does not match the leading axes of the inputs.

    Examples:
        >>> RMSNorm()(np.array([[3.0, 4.0]]))
        [[0.849, 1.131]]

    References:
        Zhang and Sennrich, 2019, "Root Mean Square Layer Normalization", arXiv:1910.07467.
    """

    axis: Axis = -1
    epsilon: float = 1e-6
    scale: bool = True

    def weights(self, input_shape: Shape) -> list[Weight]:
        shape = normalized_sizes(input_shape, self.axis)
        return [Weight("gamma", shape, "ones")] if self.scale else []

    def call(self, inputs: Array, weights: Weights, mask: Array | None) -> Array:
        real = np.broadcast_to(True if mask is None else mask[..., None], inputs.shape)
        return _normalize(inputs, weights.get("gamma"), self.axis, self.epsilon, real)
