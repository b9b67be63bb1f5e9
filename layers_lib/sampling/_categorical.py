"""Temperature and top-k sampling."""

import math
import numbers
from typing import Any

import tensorflow as tf

from layers_lib import _arguments, _private, _random, _tensors
from layers_lib._symbolic import accepts_keras_tensors

_BAD_DATA = {
    "logits": "`logits` must have no NaN, and at each position a value above -inf.",
    "temperature": "`temperature` must be finite and at least 0.",
    "top_k": "`top_k` must be whole and at least 1. To keep all classes, give their number.",
}


@accepts_keras_tensors
def sample_categorical(
    logits: Any, *, temperature: Any = 1.0, top_k: Any = None, seed: Any = None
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
        seed: A `keras.random.SeedGenerator`, which gives new samples at each call, or a whole
            number or an integer tensor of shape `[]` or `[2]`, which always give the same ones.
            All 64 bits of a seed count. `None` means Keras's global generator. Replicas draw
            different samples.

    Returns:
        `Int[batch *positions]`. The classes drawn, in int32.

    Raises:
        ValueError: If `logits` has no classes.
        ValueError: If `temperature` or `top_k` is a number out of range. The first must be finite
            and at least 0, and the second whole and at least 1.
        ValueError: If `temperature` or `top_k` does not match the leading axes of `logits`.
        ValueError: If `seed` is none of the above.
        InvalidArgumentError: If a position has NaN in its `logits` or nothing but `-inf`, or an
            entry of `temperature` or `top_k` is out of range. Under XLA, that position gets -1.

    Examples:
        >>> sample_categorical([[1.0, 3.0, 3.0], [2.0, 0.0, 1.0]], temperature=0)
        [1, 0]
        >>> sample_categorical([[1.0, 3.0, 3.0], [-np.inf, -np.inf, 0.0]], top_k=[1, 3])
        [1, 2]
        >>> np.unique(sample_categorical(np.zeros((99, 5)), top_k=2, seed=0))
        [0, 1]
        >>> sample_categorical([9.0, np.inf], temperature=100)
        1

    References:
        Fan, Lewis and Dauphin, 2018, "Hierarchical Neural Story Generation", arXiv:1805.04833.
    """
    logits = _tensors.as_tensor(logits)
    if not logits.shape.rank or logits.shape[-1] == 0:
        raise ValueError(
            "`logits` must have a known rank, and one or more classes on its last axis. "
            f"Received: logits of shape {logits.shape}"
        )
    dtype, positions = _tensors.wide_dtype(_tensors.float_dtype(logits.dtype)), logits.shape[:-1]
    logits = tf.stop_gradient(tf.cast(logits, dtype))
    top = tf.reduce_max(logits, -1)
    valid = {"logits": (top > -math.inf) & ~tf.reduce_any(tf.math.is_nan(logits), -1)}

    if isinstance(temperature, numbers.Real | str | None):
        temperature = _arguments.real_number("temperature", temperature, minimum=0)
    temperature = _per_position("temperature", temperature, top)
    valid["temperature"] = (temperature >= 0) & (temperature < math.inf)

    classes = None
    if isinstance(top_k, numbers.Real | str):
        top_k = _arguments.whole_number("top_k", top_k, minimum=1)
        if top_k < (logits.shape[-1] or math.inf):
            logits, classes = tf.math.top_k(logits, tf.minimum(top_k, tf.shape(logits)[-1]))
    elif top_k is not None:
        top_k = _per_position("top_k", top_k, top)
        valid["top_k"] = (top_k >= 1) & (top_k == tf.floor(top_k))
        size = tf.shape(logits)[-1]
        logits, classes = tf.math.top_k(logits, size)
        kept = tf.cast(tf.range(size), dtype) < top_k[..., None]
        logits = tf.where(kept, logits, tf.constant(-math.inf, dtype))

    drawn = _gumbel_max(logits, top[..., None], temperature[..., None], seed)
    if classes is not None:
        drawn = tf.gather(classes, drawn, batch_dims=positions.rank)
    for name, fine in valid.items():
        with tf.control_dependencies(_assertions(name, fine)):
            drawn = tf.where(fine, drawn, -1)
    return tf.ensure_shape(drawn, positions)


def _per_position(name: str, values: Any, like: Any) -> Any:
    values = _tensors.leading(name, _tensors.as_tensor(values, like.dtype), like.shape)
    return _tensors.broadcast_like(name, values, like)


def _gumbel_max(logits: Any, top: Any, temperature: Any, seed: Any) -> Any:
    gaps = tf.where(logits == top, tf.zeros_like(top), logits - top)  # `top` may be infinite.
    noise = -tf.math.log(-tf.math.log(_random.open_uniform(tf.shape(logits), seed, logits.dtype)))
    # In the order of `gaps / temperature + noise`, but no term grows and none is divided by 0.
    scores = gaps / tf.maximum(temperature, 1) + noise * tf.minimum(temperature, 1)
    return tf.argmax(scores, -1, output_type=tf.int32)


def _assertions(name: str, fine: Any) -> list[Any]:
    if _private.in_xla_context():  # It would drop them, with a warning.
        return []
    data = [f"{_BAD_DATA[name]} Positions at fault:", tf.reduce_sum(tf.cast(~fine, tf.int32))]
    return [tf.raw_ops.Assert(condition=tf.reduce_all(fine), data=data)]
