"""Shifting along an axis."""

import numbers
from typing import Any

import tensorflow as tf

from layers_lib import _arguments, _private, _tensors
from layers_lib._symbolic import accepts_keras_tensors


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
    mask, x = _private.get_mask(x), _tensors.as_tensor(x)
    steps, axis = _arguments.whole_number("steps", steps), _arguments.whole_number("axis", axis)
    rank = x.shape.rank or 0
    if not -rank <= axis < rank:
        raise ValueError(
            "`axis` must be an axis of `x`, whose rank must be known. "
            f"Received: axis={axis} and x of shape {x.shape}"
        )
    axis %= rank
    shifted = _moved(x, steps, axis)
    if fill is None and mask is None:
        return shifted

    real = tf.ones([tf.shape(x)[axis] if i == axis else 1 for i in range(rank)], tf.bool)
    if mask is not None:
        real &= _tensors.leading("mask", _tensors.as_tensor(mask, tf.bool), x.shape)
    shifted = tf.where(_moved(real, steps, axis), shifted, _filling(fill, x))
    shifted = tf.ensure_shape(shifted, x.shape)
    _private.set_mask(shifted, mask)
    return shifted


def _moved(x: Any, steps: int, axis: int) -> Any:
    """Shifts zeros in. Padding before slicing makes it right for more steps than `x` has."""
    paddings = [(0, 0)] * x.shape.rank
    paddings[axis] = (max(steps, 0), max(-steps, 0))
    kept = slice(None, -steps) if steps > 0 else slice(-steps, None)
    return tf.pad(x, paddings)[(*[slice(None)] * axis, kept)]


def _filling(fill: Any, x: Any) -> Any:
    if fill is None:
        return tf.zeros((), x.dtype)
    if x.dtype.is_integer:
        if isinstance(fill, numbers.Real):
            whole = _arguments.whole_number("fill", fill, minimum=x.dtype.min, maximum=x.dtype.max)
            return tf.constant(whole, x.dtype)
        if _tensors.as_tensor(fill).dtype.is_floating:
            raise ValueError(
                f"`fill` must hold integers, since `x` is {x.dtype.name}. Received: fill={fill!r}"
            )
    return _tensors.broadcast_like("fill", _tensors.as_tensor(fill, x.dtype), x)
