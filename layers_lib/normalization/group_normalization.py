"""Group and instance normalization."""

from typing import Any

import keras
from keras import ops

from layers_lib._core import ragged
from layers_lib._core.arguments import boolean, real_number, whole_number
from layers_lib._core.dtypes import float_dtype, wide_dtype
from layers_lib._core.layout import Layout
from layers_lib._core.ragged import is_ragged
from layers_lib._core.shapes import Shape, shape_of, with_checked_shape
from layers_lib._core.tensors import as_tensor, cast, leading, reshaped
from layers_lib.normalization._groups import standardize_groups


class _OverPositions(keras.layers.Layer):
    """A norm whose statistics span an example's positions and a group of its channels."""

    def __init__(self, axis: int, epsilon: float, center: bool, scale: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = whole_number("axis", axis)
        self.epsilon = real_number("epsilon", epsilon, minimum=0)
        self.center = boolean("center", center)
        self.scale = boolean("scale", scale)
        self.supports_masking = True
        # Rounding to 16 bits first would lose the spread around a large mean, or overflow.
        self.autocast = False

    def _grouping(self, input_shape: Shape) -> tuple[int, int]:
        """Returns the number of groups and their size, or refuses the shape."""
        raise NotImplementedError

    def build(self, input_shape: Shape) -> None:
        self._grouping(input_shape)
        channels = input_shape[self.axis]
        self.gamma = self._add_weight("gamma", channels, "ones") if self.scale else None
        self.beta = self._add_weight("beta", channels, "zeros") if self.center else None
        self.input_spec = keras.InputSpec(axes={self.axis: channels})

    def _add_weight(self, name: str, channels: int | None, initializer: str) -> Any:
        return self.add_weight(name=name, shape=[channels], initializer=initializer, autocast=False)

    def call(self, inputs: Any, mask: Any = None) -> Any:
        layout, channels = Layout(self.axis), self.input_spec.axes[self.axis]
        if is_ragged(inputs) and self.axis not in (-1, len(inputs.shape) - 1):
            ragged.refuse(inputs, "Unless `axis` is the last, `inputs`")
        x, mask, restore = ragged.as_dense(inputs, mask, depth=channels)
        x = as_tensor(x)
        shape = list(shape_of(x) or ())
        if -len(shape) <= self.axis < len(shape) and shape[self.axis] is None:
            shape[self.axis] = channels
            x = with_checked_shape(x, shape)
        grouping = self._grouping(tuple(shape))
        x = layout.to_last(x)
        wide = wide_dtype(float_dtype(x.dtype), self.compute_dtype)
        gamma, beta = (
            absent(grouping, wide) if w is None else reshaped(as_tensor(w, wide), grouping)
            for w, absent in ((self.gamma, ops.ones), (self.beta, ops.zeros))
        )
        if mask is not None:
            mask = leading("mask", as_tensor(mask, "bool"), shape_of(x)[:-1])
            mask = mask[..., None]
        y = standardize_groups(cast(x, wide), gamma, beta, self.epsilon, mask)
        return restore(layout.from_last(cast(y, self.compute_dtype)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._grouping(input_shape)
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = ("axis", "epsilon", "center", "scale")
        return super().get_config() | {name: getattr(self, name) for name in names}


@keras.saving.register_keras_serializable(package="layers_lib")
class GroupNorm(_OverPositions):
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

    def __init__(
        self,
        groups: int = 8,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(axis, epsilon, center, scale, **kwargs)
        if groups == -1:
            raise ValueError(
                "For a group for each channel, use `InstanceNorm`. Received: groups=-1"
            )
        self.groups = whole_number("groups", groups, minimum=1)

    def _grouping(self, input_shape: Shape) -> tuple[int, int]:
        channels = _channels(input_shape, self.axis, "a batch axis", fewest_axes=2)
        if channels % self.groups:
            raise ValueError(
                f"`groups` must divide the {channels} channels, which are on axis {self.axis}. "
                f"Received: groups={self.groups}, inputs of shape {tuple(input_shape)}"
            )
        return self.groups, channels // self.groups

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "groups": self.groups}


@keras.saving.register_keras_serializable(package="layers_lib")
class InstanceNorm(_OverPositions):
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

    def __init__(
        self,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(axis, epsilon, center, scale, **kwargs)

    def _grouping(self, input_shape: Shape) -> tuple[int, int]:
        return _channels(input_shape, self.axis, "a batch axis, positions", fewest_axes=3), 1


def _channels(input_shape: Shape, axis: int, others: str, *, fewest_axes: int) -> int:
    rank = len(input_shape)
    channels = input_shape[axis] if rank >= fewest_axes and 0 < abs(axis) < rank else None
    if not channels:
        raise ValueError(
            f"`inputs` must have a known rank, {others}, and a known number of channels on another "
            f"axis, `axis`. Received: axis={axis}, inputs of shape {tuple(input_shape)}"
        )
    return channels
