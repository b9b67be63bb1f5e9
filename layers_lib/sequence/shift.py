"""Shifting along an axis."""

import numbers
from typing import Any

import numpy as np
from keras import ops

from layers_lib._backends.private_keras.attachments import get_mask, set_mask
from layers_lib._core.arguments import whole_number
from layers_lib._core.dtypes import dtype_of, is_float, is_integer
from layers_lib._core.shapes import shape_of, with_checked_shape
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor, broadcast_like, constant, leading


@accepts_keras_tensors
def shift(x: Any, steps: int = 1, *, axis: int = 1, fill: Any = None) -> Any:
    """Moves `x` along an axis, dropping what leaves at one end and filling the gap at the other.

    `y[t] = x[t - steps]` where `x` has such a position, and `fill` elsewhere.

    One step along axis 1 turns targets into a decoder's inputs. On images, axes 1 and 2 give the
    down and right shifts of PixelCNN++.

    A Keras mask on `x` is passed on unmoved, so that it still matches the targets. Masked positions
    count as outside `x`: padding is never moved into a real position.

    Args:
        x: `Float[batch *rest depth]`, or any other rank and dtype.
        steps: How far to move it. A positive number delays it, and a negative one advances it.
        axis: The axis to move along.
        fill: `Float[#batch *#rest #depth]`, or anything else that broadcasts to `x`, such as a
            start token or a learned vector. `None` means 0, which for token ids is what
            `Embedding(mask_zero=True)` takes for padding.

    Returns:
        `Float[batch *rest depth]`, in the dtype of `x`.

    Raises:
        ValueError: If `steps` is not a whole number.
        ValueError: If `axis` is not an axis of `x`.
        ValueError: If `fill` does not broadcast to `x`, or is a number that its dtype cannot hold.

    Examples:
        >>> shift([[5, 6, 7]], fill=1)
        [[1, 5, 6]]
        >>> shift([1.0, 2.0, 3.0], -2, axis=0)
        [3.0, 0.0, 0.0]
        >>> shift([[True, True]])
        [[False, True]]

    References:
        Salimans, Karpathy, Chen and Kingma, 2017, "PixelCNN++", arXiv:1701.05517.
    """
    mask, x = get_mask(x), as_tensor(x)
    steps, axis = whole_number("steps", steps), whole_number("axis", axis)
    rank = x.ndim or 0
    if not -rank <= axis < rank:
        raise ValueError(
            "`axis` must be an axis of `x`, whose rank must be known. "
            f"Received: axis={axis} and x of shape {shape_of(x)}"
        )
    axis %= rank
    shifted = _moved(x, steps, axis)
    if fill is None and mask is None:
        return shifted

    real = ops.ones([ops.shape(x)[axis] if i == axis else 1 for i in range(rank)], "bool")
    if mask is not None:
        real = real & leading("mask", as_tensor(mask, "bool"), shape_of(x))
    shifted = ops.where(_moved(real, steps, axis), shifted, _filling(fill, x))
    shifted = with_checked_shape(shifted, x.shape)
    set_mask(shifted, mask)
    return shifted


def _moved(x: Any, steps: int, axis: int) -> Any:
    """Shifts zeros in. Padding before slicing makes it right for more steps than `x` has."""
    paddings = [(0, 0)] * x.ndim
    paddings[axis] = (max(steps, 0), max(-steps, 0))
    kept = slice(None, -steps) if steps > 0 else slice(-steps, None)
    return ops.pad(x, paddings)[(*[slice(None)] * axis, kept)]


def _filling(fill: Any, x: Any) -> Any:
    if fill is None:
        return ops.zeros((), x.dtype)
    if is_integer(x):
        if isinstance(fill, numbers.Real):
            limits = np.iinfo(dtype_of(x))
            whole = whole_number("fill", fill, minimum=limits.min, maximum=limits.max)
            return constant(whole, x.dtype)
        if is_float(as_tensor(fill)):
            raise ValueError(
                f"`fill` must hold integers, since `x` is {dtype_of(x)}. Received: fill={fill!r}"
            )
    return broadcast_like("fill", as_tensor(fill, x.dtype), x)
