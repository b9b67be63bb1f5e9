"""Sampling from a discretized logistic mixture."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from layers_lib import _arguments, _tensors
from layers_lib._random import open_uniform
from layers_lib._symbolic import accepts_keras_tensors
from layers_lib.losses.logistic._grid import place
from layers_lib.losses.logistic._mixture import Mixture, locate, pairs_into

# A scale this large already puts every sample on an outermost level, and it cannot overflow.
_MAX_LOG_SCALE = 70.0


@accepts_keras_tensors
def sample_discretized_mix_logistic(
    y_pred: Any,
    channels: int,
    *,
    temperature: float = 1.0,
    seed: Any = None,
    levels: int = 256,
    value_range: Sequence[float] | None = None,
    layout: str = "t2t",
    log_scale_min: float | None = None,
) -> Any:
    """Draws labels from the distribution that `discretized_mix_logistic_loss` scores.

    Each position draws one component, and then its channels in order, each given the levels
    already drawn. Samples lie on the grid. They have no gradient, and are NaN where the mixture is.

    Args:
        y_pred: `Float[*positions parameters]`. The mixture.
        channels: The number of channels that `y_pred` describes.
        temperature: Divides the logits and multiplies the scales, after their floor. 0 gives the
            levels nearest to the means of the heaviest component.
        seed: A `keras.random.SeedGenerator`, which gives new samples at each call, or a whole
            number or an integer tensor of shape `[]` or `[2]`, which always give the same ones.
            `None` means Keras's global generator. Replicas draw different samples.
        levels: How many values a channel can take.
        value_range: The labels of the lowest and highest levels. `None` means 0 and `levels - 1`.
        layout: `"t2t"` or `"pixelcnn++"`, as in `discretized_mix_logistic_loss`.
        log_scale_min: The floor of the log-scales. `None` means `-7 - ln((levels - 1) / 255)`.

    Returns:
        `Float[*positions {channels}]`. Labels as the loss takes them, in at least float32.

    Raises:
        ValueError: If `channels` is not a whole number of at least 1.
        ValueError: If `temperature` is negative or not finite.
        ValueError: If `seed` is none of the above.
        ValueError: If `levels` is not a whole number from 2 to 65,536.
        ValueError: If `value_range` is not a finite, ascending pair.
        ValueError: If `layout` is unknown, or is `"pixelcnn++"` without three channels.
        ValueError: If `log_scale_min` is not a number from -50 to 50.
        ValueError: If the last axis of `y_pred` does not hold a whole number of components.

    Examples:
        >>> sample_discretized_mix_logistic([[0.0, 0.6, 0.0]], 1, temperature=0)
        [[204.0]]
        >>> mixtures = [[0.0, -0.7, 0.0], [0.0, 0.3, 0.0], [0.0, 0.9, 0.0], [np.nan, 0.0, 0.0]]
        >>> sample_discretized_mix_logistic(mixtures, 1, temperature=0, levels=65536)
        [[9830], [42598], [62258], [nan]]
        >>> sample_discretized_mix_logistic([[0.0, 5.0, -7.0]], 1, value_range=(-1, 1))
        [[1.000]]
        >>> def draw(seed):
        ...     return sample_discretized_mix_logistic(np.zeros((9, 3)), 1, seed=np.array(seed))
        >>> np.array_equal(draw([1, 2]), draw([1, 2])), np.array_equal(draw([1, 2]), draw([1, 3]))
        (True, False)

    References:
        Salimans, Karpathy, Chen and Kingma, 2017, "PixelCNN++", arXiv:1701.05517.
    """
    channels = _arguments.whole_number("channels", channels, minimum=1)
    temperature = _arguments.real_number("temperature", temperature, minimum=0)
    mixture = Mixture(levels, value_range, layout, log_scale_min)
    y_pred = _tensors.as_tensor(y_pred)
    dtype = _tensors.wide_dtype(_tensors.float_dtype(y_pred.dtype))
    size = mixture.checked_size(y_pred, channels)
    columns = locate(mixture.layout, size, channels)
    parameters = tf.stop_gradient(tf.reshape(tf.cast(y_pred, dtype), [-1, size]))

    components = len(columns.logits)
    uniform = open_uniform([tf.shape(parameters)[0], components + channels], seed, dtype)
    for_component, for_channels = tf.split(uniform, [components, channels], axis=1)
    logits = parameters[:, :components]
    logits -= tf.reduce_max(logits, 1, keepdims=True)
    component = tf.argmax(logits - temperature * tf.math.log(-tf.math.log(for_component)), 1)

    chosen = tf.gather(
        parameters, tf.gather(np.concatenate(columns[1:]).T, component), batch_dims=1
    )
    means, log_scales, coefficients = tf.split(chosen, [channels, channels, -1], axis=1)
    scales = tf.exp(tf.clip_by_value(log_scales, mixture.floor, _MAX_LOG_SCALE))
    offsets = temperature * scales * tf.math.log(for_channels / (1 - for_channels))

    drawn: list[Any] = []
    for channel in range(channels):
        mean = means[:, channel]
        if drawn:
            earlier = sum(place(tf.stack(drawn, 1), mixture.grid.top, dtype))
            mean += tf.reduce_sum(tf.tanh(coefficients[:, pairs_into(channel)]) * earlier, 1)
        drawn.append(_nearest_level(mean, offsets[:, channel], mixture.grid.top))

    labels = mixture.grid.labels_of(tf.stack(drawn, 1), dtype)
    undefined = tf.reduce_any(tf.math.is_nan(tf.concat([logits, parameters], 1)), 1, keepdims=True)
    labels = tf.where(undefined, tf.constant(math.nan, labels.dtype), labels)
    labels = tf.reshape(labels, tf.concat([tf.shape(y_pred)[:-1], [channels]], 0))
    return tf.ensure_shape(labels, [*y_pred.shape[:-1], channels])


def _nearest_level(mean: Any, offset: Any, top: int) -> Any:
    """Rounds `mean + offset` to the grid. Their plain sum would blur the edges of 16-bit levels."""

    def rounded(level: Any) -> Any:
        return tf.cast(tf.clip_by_value(tf.round(level), 0, top), tf.int32)

    start = rounded((mean + 1) * (top / 2))
    coarse, fine = place(start, top, mean.dtype)
    steps = tf.round((mean - coarse - fine + offset) * (top / 2))
    return rounded(tf.cast(start, mean.dtype) + steps)
