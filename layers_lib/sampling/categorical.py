"""Temperature, top-k and nucleus sampling."""

import functools
import math
import numbers
from typing import Any

from keras import ops

from layers_lib._core.arguments import real_number, whole_number
from layers_lib._core.dtypes import dtype_of, float_dtype, wide_dtype
from layers_lib._core.seeds import open_uniform
from layers_lib._core.shapes import shape_of, with_checked_shape
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor, broadcast_like, largest, leading, passed

_BAD_DATA = {
    "logits": "`logits` must have no NaN, and at each position a value above -inf.",
    "temperature": "`temperature` must be finite and at least 0.",
    "top_k": "`top_k` must be whole and at least 1. To keep all classes, give their number.",
    "top_p": "`top_p` must be above 0 and at most 1.",
}


@accepts_keras_tensors
def sample_categorical(
    logits: Any, *, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, seed: Any = None
) -> Any:
    """Draws a class at each position, at a temperature and from the likeliest few.

    `probability = softmax(logits / temperature)`, over the `top_k` largest logits.

    Of equal logits, the one with the lower index counts as the larger. So exactly `top_k` classes
    are kept, and `top_k=1` and `temperature=0` both give the first maximum. A class whose logit is
    `-inf` is never drawn, and any whose logit is `inf` share all the probability.

    Args:
        logits: `Float[batch *positions classes]`, or `[classes]`. Unnormalized log-probabilities.
        temperature: `Float[#batch]`. One number, one for each example, or one for each position.
        top_k: `Int[#batch]`. How many classes to keep, given in the same ways. `None` keeps all,
            and so does any number from `classes` up. A Python number is the fastest: a tensor has
            all the classes sorted.
        top_p: `Float[#batch]`. Given in the same ways. Of the classes that `top_k` leaves, it keeps
            the fewest likeliest whose probabilities add up to this. `None` and 1 keep all.
        seed: A `keras.random.SeedGenerator`, which gives new samples at each call, or a whole
            number or an integer tensor of shape `[]` or `[2]`, which always give the same ones.
            All 64 bits of a seed count. `None` means Keras's global generator. Replicas draw
            different samples.

    Returns:
        `Int[batch *positions]`. The classes drawn, in int32.

    Raises:
        ValueError: If `logits` has no classes.
        ValueError: If `temperature`, `top_k` or `top_p` is a number out of range. The first must be
            finite and at least 0, the second whole and at least 1, and the third in (0, 1].
        ValueError: If `temperature`, `top_k` or `top_p` does not match the leading axes of
            `logits`.
        ValueError: If `seed` is none of the above.
        InvalidArgumentError: If a position has NaN in its `logits` or nothing but `-inf`, or an
            entry of `temperature`, `top_k` or `top_p` is out of range. Under XLA, that position
            gets -1.

    Examples:
        >>> sample_categorical([[1.0, 3.0, 3.0], [2.0, 0.0, 1.0]], temperature=0)
        [1, 0]
        >>> sample_categorical([[1.0, 3.0, 3.0], [-np.inf, -np.inf, 0.0]], top_k=[1, 3])
        [1, 2]
        >>> np.unique(sample_categorical(np.zeros((99, 5)), top_k=2, seed=0))
        [0, 1]
        >>> np.unique(sample_categorical(np.log([[0.2, 0.5, 0.3]] * 99), top_p=0.6, seed=0))
        [1, 2]
        >>> sample_categorical([9.0, np.inf], temperature=100)
        1

    References:
        Fan, Lewis and Dauphin, 2018, "Hierarchical Neural Story Generation", arXiv:1805.04833.
        Holtzman et al., 2019, "The Curious Case of Neural Text Degeneration", arXiv:1904.09751.
    """
    logits = as_tensor(logits)
    if not logits.ndim or logits.shape[-1] == 0:
        raise ValueError(
            "`logits` must have a known rank, and one or more classes on its last axis. "
            f"Received: logits of shape {shape_of(logits)}"
        )
    dtype, positions = wide_dtype(float_dtype(logits.dtype)), shape_of(logits)[:-1]
    logits = ops.stop_gradient(ops.cast(logits, dtype))
    top = largest(logits, -1)
    valid = {"logits": (top > -math.inf) & ~ops.any(ops.isnan(logits), -1)}

    if isinstance(temperature, numbers.Real | str | None):
        temperature = real_number("temperature", temperature, minimum=0)
    temperature = _per_position("temperature", temperature, top)
    valid["temperature"] = (temperature >= 0) & (temperature < math.inf)

    classes, size = None, ops.shape(logits)[-1]
    if isinstance(top_k, numbers.Real | str):
        top_k = whole_number("top_k", top_k, minimum=1)
        if not isinstance(size, int):
            logits, classes = ops.top_k(logits, ops.minimum(top_k, size))
        elif top_k < size:
            logits, classes = ops.top_k(logits, top_k)
    elif top_k is not None:
        top_k = _per_position("top_k", top_k, top)
        valid["top_k"] = (top_k >= 1) & (top_k == ops.floor(top_k))
        logits, classes = ops.top_k(logits, size)
        kept = ops.cast(ops.arange(size), dtype) < top_k[..., None]
        logits = ops.where(kept, logits, -math.inf)

    if isinstance(top_p, numbers.Real | str) and not 0 < real_number("top_p", top_p) <= 1:
        raise ValueError(f"{_BAD_DATA['top_p']} Received: top_p={top_p!r}")
    if top_p is not None:
        top_p = _per_position("top_p", top_p, top)
        valid["top_p"] = (top_p > 0) & (top_p <= 1)
        if classes is None:
            logits, classes = ops.top_k(logits, size)
        logits = _nucleus(logits, *(x[..., None] for x in (top, temperature, top_p)))

    drawn = _gumbel_max(logits, top[..., None], temperature[..., None], seed)
    if classes is not None:
        drawn = ops.cast(ops.take_along_axis(classes, drawn[..., None], -1)[..., 0], "int32")
    for name, fine in valid.items():
        message = f"{_BAD_DATA[name]} Positions at fault:"
        drawn = ops.where(passed(fine, message, functools.partial(_count_false, fine)), drawn, -1)
    return with_checked_shape(drawn, positions)


def _per_position(name: str, values: Any, like: Any) -> Any:
    values = leading(name, as_tensor(values, like.dtype), shape_of(like))
    return broadcast_like(name, values, like)


def _gaps(logits: Any, top: Any) -> Any:
    return ops.where(logits == top, ops.zeros_like(top), logits - top)  # `top` may be infinite.


def _nucleus(descending: Any, top: Any, temperature: Any, top_p: Any) -> Any:
    odds = ops.exp(_gaps(descending, top) / ops.where(temperature > 0, temperature, 1))
    before = ops.cumsum(odds, -1) - odds
    kept = (before < top_p * ops.sum(odds, -1, keepdims=True)) | (top_p == 1)
    return ops.where(kept, descending, -math.inf)


def _gumbel_max(logits: Any, top: Any, temperature: Any, seed: Any) -> Any:
    gaps = _gaps(logits, top)
    gumbel = -ops.log(-ops.log(open_uniform(ops.shape(logits), seed, dtype_of(logits))))
    # In the order of `gaps / temperature + gumbel`, but no term grows and none is divided by 0.
    scores = gaps / ops.maximum(temperature, 1) + gumbel * ops.minimum(temperature, 1)
    return ops.cast(ops.argmax(scores, -1), "int32")


def _count_false(fine: Any) -> list[Any]:
    return [ops.sum(ops.cast(~fine, "int32"))]
