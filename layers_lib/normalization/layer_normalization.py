"""Layer normalization."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._core import ragged
from layers_lib._core.arguments import boolean, real_number, whole_number
from layers_lib._core.dtypes import float_dtype, wide_dtype
from layers_lib._core.ragged import is_ragged
from layers_lib._core.shapes import Shape, can_be_equal, is_among, shape_of, with_checked_shape
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor, leading
from layers_lib.normalization._standardize import standardize

Axis = int | Sequence[int]


@accepts_keras_tensors
def layer_norm(
    x: Any, gamma: Any = None, beta: Any = None, *, axis: Axis = -1, epsilon: float = 1e-6
) -> Any:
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
    axis = _checked_axis(axis)
    epsilon = real_number("epsilon", epsilon, minimum=0)
    return _normalize(x, gamma, beta, axis, epsilon)


@keras.saving.register_keras_serializable(package="layers_lib")
class LayerNorm(keras.layers.Layer):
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

    def __init__(
        self,
        axis: Axis = -1,
        epsilon: float = 1e-6,
        center: bool = True,
        scale: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.axis = _checked_axis(axis)
        self.epsilon = real_number("epsilon", epsilon, minimum=0)
        self.center = boolean("center", center)
        self.scale = boolean("scale", scale)
        self.supports_masking = True
        # Rounding to 16 bits first would lose the spread around a large mean, or overflow.
        self.autocast = False

    def build(self, input_shape: Sequence[int | None]) -> None:
        axes = _resolved_axes(self.axis, input_shape)
        shape = tuple(input_shape[axis] for axis in axes)
        if None in shape and (self.scale or self.center):
            raise ValueError(
                "The axes in `axis` need known sizes, since `gamma` and `beta` have an entry for "
                "each position along them. Fix those sizes, or pass `center=False, scale=False`. "
                f"Received: axis={self.axis!r}, inputs of shape {tuple(input_shape)}"
            )
        self.gamma = self._add_weight("gamma", shape, "ones") if self.scale else None
        self.beta = self._add_weight("beta", shape, "zeros") if self.center else None

    def _add_weight(self, name: str, shape: Sequence[int | None], initializer: str) -> Any:
        return self.add_weight(name=name, shape=shape, initializer=initializer, autocast=False)

    def call(self, inputs: Any, mask: Any = None) -> Any:
        dtype = self.compute_dtype
        return _normalize(inputs, self.gamma, self.beta, self.axis, self.epsilon, dtype, mask)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        _checked_axes(self.axis, input_shape, *(getattr(self, w, None) for w in ("gamma", "beta")))
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "axis": self.axis,
            "epsilon": self.epsilon,
            "center": self.center,
            "scale": self.scale,
        }


def _normalize(
    x: Any, gamma: Any, beta: Any, axis: Axis, epsilon: float, dtype: Any = None, mask: Any = None
) -> Any:
    x = x if is_ragged(x) else as_tensor(x)
    dtype = dtype or float_dtype(x.dtype)
    if (shape := shape_of(x)) is None:
        raise ValueError(
            "`axis` needs inputs of known rank. Give them one with `tf.ensure_shape`; the sizes "
            f"may stay unknown. Received: axis={axis!r}, inputs of unknown rank"
        )
    wide = wide_dtype(float_dtype(x.dtype), dtype)
    gamma, beta = (None if w is None else as_tensor(w, wide) for w in (gamma, beta))
    axes = _checked_axes(axis, shape, gamma, beta)
    weight = beta if gamma is None else gamma
    sizes = {} if weight is None else dict(zip(axes, weight.shape, strict=True))
    if mask is not None and is_among(1, axes) and not is_ragged(x):
        _refuse_channels_first_mask(shape, shape_of(as_tensor(mask)))
    x, mask, restore = ragged.as_dense(x, mask, axes=axes, depth=sizes.get(len(shape) - 1))
    for weight in (gamma, beta):
        if weight is not None and not all(shape_of(x)[one] for one in axes):
            # Or an axis of unknown size that turned out to be 1 would broadcast.
            sizes = dict(zip(axes, weight.shape, strict=True))
            x = with_checked_shape(x, [sizes.get(one) for one in range(x.ndim)])
    if mask is not None:
        mask = as_tensor(mask, "bool")
        # A mask that is constant along `axes` keeps or drops whole groups: no statistic changes.
        spread = leading("mask", mask, shape_of(x))
        mask = spread if axes[0] < mask.ndim else None
    y = standardize(x, gamma, beta, wide=wide, axes=axes, epsilon=epsilon, mask=mask)
    return restore(ops.cast(y, dtype))


def _refuse_channels_first_mask(shape: Shape, mask: Shape) -> None:
    """Refuses a mask of all axes but the channels on axis 1, which would be read as theirs."""
    if len(mask or ()) != len(shape) - 1 or len(mask) < 2 or 1 in mask[1:] or shape[1] is None:
        return
    if not (can_be_equal(mask[1:], shape[2:]) and _is_meant_first(shape, mask)):
        return
    raise ValueError(
        "`mask` must match the leading axes of the inputs, and this one looks channels first. If "
        "it is, pass `mask[:, None]`, or use `keras.layers.LayerNormalization`, which reads no "
        "mask. If the channels are last, pass `mask[..., None]`. "
        f"Received: mask of shape {mask}, inputs of shape {shape}"
    )


def _is_meant_first(shape: Shape, mask: Shape) -> bool:
    """Where the shapes fit both layouts, only Keras's setting can tell."""
    if not can_be_equal(mask[1:], shape[1:-1]):
        return True
    fits_both = can_be_equal(shape[1:-1], shape[2:])
    return bool(fits_both and keras.config.image_data_format() == "channels_first")


def _checked_axis(axis: Any) -> Axis:
    several = isinstance(axis, list | tuple | range) or np.ndim(axis) > 0
    if not several:
        return whole_number("axis", axis)
    axes = tuple(whole_number("axis", one) for one in axis)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(
            f"`axis` must name at least one axis, and none twice. Received: axis={axis!r}"
        )
    return axes


def _resolved_axes(axis: Axis, shape: Sequence[int | None]) -> tuple[int, ...]:
    """Returns `axis` as ascending, non-negative axes of `shape`."""
    given, rank = [axis] if isinstance(axis, int) else axis, len(shape)
    axes = {one % rank for one in given if -rank <= one < rank}
    if len(axes) < len(given):
        raise ValueError(
            f"`axis` must name different axes of the inputs, which have {rank}. "
            f"Received: axis={axis!r}, inputs of shape {tuple(shape)}"
        )
    return tuple(sorted(axes))


def _checked_axes(
    axis: Axis, shape: Sequence[int | None], gamma: Any, beta: Any
) -> tuple[int, ...]:
    """Returns the resolved axes, once sure that `gamma` and `beta` fit them."""
    axes = _resolved_axes(axis, shape)
    expected = tuple(shape[one] for one in axes)
    for name, weight in (("gamma", gamma), ("beta", beta)):
        if weight is not None and not can_be_equal(expected, shape_of(weight)):
            raise ValueError(
                f"`{name}` must have the shape of the normalized axes, {expected}. Received: "
                f"{name} of shape {tuple(weight.shape)}, axis={axis!r}, "
                f"inputs of shape {tuple(shape)}"
            )
    return axes
