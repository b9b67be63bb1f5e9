"""The arguments, masks and ragged inputs of the norms that take any axes."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from layers_lib._core import ragged
from layers_lib._core.arguments import whole_number
from layers_lib._core.dtypes import float_dtype, wide_dtype
from layers_lib._core.ragged import is_ragged
from layers_lib._core.shapes import Shape, can_be_equal, is_among, shape_of, with_checked_shape
from layers_lib._core.tensors import as_tensor, cast, leading

Axis = int | Sequence[int]


def normalize(
    formula: Callable[..., Any],
    x: Any,
    gamma: Any,
    beta: Any,
    axis: Axis,
    epsilon: float,
    dtype: Any = None,
    mask: Any = None,
) -> Any:
    """Checks the arguments, and applies one of the formulas of `_standardize`."""
    x = x if is_ragged(x) else as_tensor(x)
    dtype = dtype or float_dtype(x.dtype)
    if (shape := shape_of(x)) is None:
        raise ValueError(
            "`axis` needs inputs of known rank. Give them one with `tf.ensure_shape`; the sizes "
            f"may stay unknown. Received: axis={axis!r}, inputs of unknown rank"
        )
    wide = wide_dtype(float_dtype(x.dtype), dtype)
    gamma, beta = (None if w is None else as_tensor(w, wide) for w in (gamma, beta))
    axes = checked_axes(axis, shape, gamma, beta)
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
    y = formula(x, gamma, beta, wide=wide, axes=axes, epsilon=epsilon, mask=mask)
    return restore(cast(y, dtype))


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


def checked_axis(axis: Any) -> Axis:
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


def checked_axes(axis: Axis, shape: Sequence[int | None], gamma: Any, beta: Any) -> tuple[int, ...]:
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


def weight_shape(axis: Axis, input_shape: Any, fix: str | None) -> Shape:
    """Returns the sizes along `axis`. `fix` is how to do without weights, if there are any."""
    shape = tuple(input_shape[one] for one in _resolved_axes(axis, input_shape))
    if None in shape and fix:
        raise ValueError(
            "The axes in `axis` need known sizes, since a weight has an entry for each position "
            f"along them. Fix those sizes, or pass `{fix}`. "
            f"Received: axis={axis!r}, inputs of shape {tuple(input_shape)}"
        )
    return shape
