"""Specs of group and instance normalization."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Hard, Layer, Shape, Weight, Weights, choice, spec


def _weights(layer: Any, channels: int) -> list[Weight]:
    gamma = [Weight("gamma", (channels,), "ones")] if layer.scale else []
    beta = [Weight("beta", (channels,), "zeros")] if layer.center else []
    return gamma + beta


def _normalize(
    layer: Any, inputs: Array, weights: Weights, mask: Array | None, groups: int
) -> Array:
    x, epsilon = np.moveaxis(inputs, int(layer.axis), -1), layer.epsilon
    real = np.ones(x.shape[:-1], bool) if mask is None else mask.astype(bool)
    group_of_channel = np.arange(x.shape[-1]) // (x.shape[-1] // groups)
    y = np.zeros(x.shape)
    for example in range(len(x)):
        for group in range(groups):
            members = real[example][..., None] & (group_of_channel == group)
            if members.any():
                values = x[example][members]
                y[example][members] = (values - values.mean()) / np.sqrt(values.var() + epsilon)
    return np.moveaxis(y * weights.get("gamma", 1) + weights.get("beta", 0), -1, int(layer.axis))


def _positions(fewest: int) -> st.SearchStrategy[Shape]:
    return st.lists(st.integers(1, 4), min_size=fewest, max_size=3).map(tuple)


_RAISES: dict[str, Any] = {
    "`axis` is not": [{"axis": 0}, {"axis": 0.5}, {"axis": 5}, {"axis": -6}],
    "`epsilon` is negative": [{"epsilon": -1e-6}, {"epsilon": float("nan")}],
    "`center` or `scale`": [{"center": "false"}, {"scale": None}],
    "`mask` does not match": lambda target: target()(
        np.ones((2, 3, 8)), mask=np.ones((2, 5), bool)
    ),
}


_CASES = {
    "axis": lambda positions: choice(-1, len(positions) + 1),  # The judge moves it elsewhere.
    "epsilon": choice(1e-5, 1e-3, 0.5),
    "center": choice(True, False),
    "scale": choice(True, False),
}
_HARD = {
    "within 1e-3 at a mean of 1e6": Hard(
        {
            "positions": choice((64,), (24, 32)),
            "inputs": lambda rng, shape: 1e6 + rng.normal(size=shape),
        },
        atol=1e-3,
    )
}


@spec(
    cases={
        "groups": choice(2, 1, 3, 8, 2.0),
        "channels": lambda groups: choice(2 * int(groups), int(groups), 3 * int(groups)),
        "positions": _positions(0),
        **_CASES,
    },
    raises={
        "`groups` is not": [
            lambda GroupNorm: GroupNorm(0),
            lambda GroupNorm: GroupNorm(-1),
            lambda GroupNorm: GroupNorm(1.5),
            lambda GroupNorm: GroupNorm(4)(np.ones((1, 2, 6))),
        ],
        "`inputs` lacks": [
            lambda GroupNorm: GroupNorm(1)(np.ones(4)),
            lambda GroupNorm, kit: GroupNorm(1)(kit.symbolic((3, None))),
        ],
        **_RAISES,
    },
    hard=_HARD,
)
class GroupNorm(Layer):
    """Normalizes each group of channels of each example, over all its real positions.

    `y = (x - mean) / sqrt(variance + epsilon) * gamma + beta`

    The variance is the biased one. Statistics are computed in at least float32, from the inputs as
    they arrive, and in float32 the result is within 1e-3 at a mean of 1e6 and unit spread. Later
    positions change earlier outputs, so it has no place in a causal model.

    The weights, `gamma` (ones) then `beta` (zeros), have an entry for each channel. They are
    interchangeable with those of `keras.layers.GroupNormalization`.

    Args:
        groups: The number of groups, each of consecutive channels. Keras's default is 32.
        axis: The axis of the channels. As in Keras, it does not follow `image_data_format()`. The
            mask has all the other axes.
        epsilon: Added to the variance. Keras's default is 1e-3.
        center: Whether to add `beta`.
        scale: Whether to multiply by `gamma`.

    Call arguments:
        inputs: `Float[batch *positions channels]`. Only the number of channels must be known. With
            the channels last, it may be ragged, and then so are the outputs.
        mask: `Bool[batch *positions]`. Masked positions stay out of the statistics, and the mask
            is passed on.

    Returns:
        `Float[batch *positions channels]`, in the layer's compute dtype.

    Raises:
        ValueError: If `groups` is not a positive whole number that divides the channels.
        ValueError: If `axis` is not an axis of the inputs after the first.
        ValueError: If `epsilon` is negative or not finite.
        ValueError: If `center` or `scale` is neither true nor false.
        ValueError: If `inputs` lacks a batch axis or a known number of channels.
        ValueError: If `mask` does not match the leading axes of the inputs.

    Examples:
        >>> GroupNorm(2)(np.array([[1.0, 3.0, 50.0, 10.0]]))
        [[-1.000, 1.000, 1.000, -1.000]]
        >>> steps = np.array([[[1.0, 1.0], [3.0, 3.0], [99.0, 99.0]]])
        >>> GroupNorm(1)(steps, mask=np.array([[True, True, False]]))[0, :2]
        [[-1.000, -1.000], [1.000, 1.000]]

    References:
        Wu and He, 2018, "Group Normalization", arXiv:1803.08494.
    """

    groups: int = 8
    _: KW_ONLY
    axis: int = -1
    epsilon: float = 1e-5
    center: bool = True
    scale: bool = True

    def weights(self, input_shape: Shape) -> list[Weight]:
        return _weights(self, input_shape[int(self.axis)])

    def call(self, inputs: Array, weights: Weights, mask: Array | None) -> Array:
        return _normalize(self, inputs, weights, mask, int(self.groups))


@spec(
    cases={"positions": _positions(1), **_CASES},
    raises={
        "`inputs` lacks": [
            lambda InstanceNorm: InstanceNorm()(np.ones((2, 4))),
            lambda InstanceNorm, kit: InstanceNorm()(kit.symbolic((3, None))),
        ],
        **_RAISES,
    },
    hard=_HARD,
)
class InstanceNorm(Layer):
    """Normalizes each channel of each example, over all its real positions.

    `y = (x - mean) / sqrt(variance + epsilon) * gamma + beta`

    This is `GroupNorm` with a group for each channel, and it has the same weights. In float32 the
    result is within 1e-3 at a mean of 1e6 and unit spread. It keeps no moving statistics.

    Args:
        axis: The axis of the channels. As in Keras, it does not follow `image_data_format()`. The
            mask has all the other axes.
        epsilon: Added to the variance. Keras's `GroupNormalization(groups=-1)` has 1e-3.
        center: Whether to add `beta`.
        scale: Whether to multiply by `gamma`.

    Call arguments:
        inputs: `Float[batch *positions channels]`. Only the number of channels must be known. With
            the channels last, it may be ragged, and then so are the outputs.
        mask: `Bool[batch *positions]`. Masked positions stay out of the statistics, and the mask
            is passed on.

    Returns:
        `Float[batch *positions channels]`, in the layer's compute dtype.

    Raises:
        ValueError: If `axis` is not an axis of the inputs after the first.
        ValueError: If `epsilon` is negative or not finite.
        ValueError: If `center` or `scale` is neither true nor false.
        ValueError: If `inputs` lacks an axis of positions or a known number of channels.
        ValueError: If `mask` does not match the leading axes of the inputs.

    Examples:
        >>> InstanceNorm()(np.array([[[1.0, 50.0], [3.0, 10.0]]]))
        [[[-1.000, 1.000], [1.000, -1.000]]]

    References:
        Ulyanov, Vedaldi and Lempitsky, 2016, "Instance Normalization: The Missing Ingredient for
        Fast Stylization", arXiv:1607.08022.
    """

    _: KW_ONLY
    axis: int = -1
    epsilon: float = 1e-5
    center: bool = True
    scale: bool = True

    def weights(self, input_shape: Shape) -> list[Weight]:
        return _weights(self, input_shape[int(self.axis)])

    def call(self, inputs: Array, weights: Weights, mask: Array | None) -> Array:
        return _normalize(self, inputs, weights, mask, inputs.shape[int(self.axis)])
