"""Sampling from a discretized logistic mixture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from layers_lib._core.arguments import real_number, whole_number
from layers_lib._core.dtypes import float_dtype, wide_dtype
from layers_lib._core.seeds import open_uniform
from layers_lib._core.shapes import with_checked_shape
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor, constant, largest, nan_unless
from layers_lib.losses._logistic_grid import place
from layers_lib.losses.logistic_mixture import Mixture, locate, pairs_into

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
    channels = whole_number("channels", channels, minimum=1)
    temperature = real_number("temperature", temperature, minimum=0)
    mixture = Mixture(levels, value_range, layout, log_scale_min)
    y_pred = as_tensor(y_pred)
    dtype = wide_dtype(float_dtype(y_pred.dtype))
    size = mixture.checked_size(y_pred, channels)
    columns = locate(mixture.layout, size, channels)
    parameters = ops.stop_gradient(ops.reshape(ops.cast(y_pred, dtype), [-1, size]))

    components = len(columns.logits)
    draws = open_uniform([ops.shape(parameters)[0], components + channels], seed, dtype)
    for_component, for_channels = draws[:, :components], draws[:, components:]
    logits = parameters[:, :components]
    logits = logits - largest(logits, 1, keepdims=True)
    component = ops.argmax(logits - temperature * ops.log(-ops.log(for_component)), 1)

    places = ops.take(constant(np.concatenate(columns[1:]).T.copy(), "int32"), component, axis=0)
    chosen = ops.take_along_axis(parameters, places, axis=1)
    means, log_scales = chosen[:, :channels], chosen[:, channels : 2 * channels]
    coefficients = chosen[:, 2 * channels :]
    scales = ops.exp(ops.clip(log_scales, mixture.floor, _MAX_LOG_SCALE))
    offsets = temperature * scales * ops.log(for_channels / (1 - for_channels))

    drawn: list[Any] = []
    for channel in range(channels):
        mean = means[:, channel]
        if drawn:
            earlier = sum(place(ops.stack(drawn, 1), mixture.grid.top, dtype))
            mean = mean + ops.sum(ops.tanh(coefficients[:, pairs_into(channel)]) * earlier, 1)
        drawn.append(_nearest_level(mean, offsets[:, channel], mixture.grid.top))

    labels = mixture.grid.labels_of(ops.stack(drawn, 1), dtype)
    undefined = ops.any(ops.isnan(ops.concatenate([logits, parameters], 1)), 1, keepdims=True)
    labels = nan_unless(~undefined, labels)
    labels = ops.reshape(labels, [*ops.shape(y_pred)[:-1], channels])
    return with_checked_shape(labels, [*y_pred.shape[:-1], channels])


def _nearest_level(mean: Any, offset: Any, top: int) -> Any:
    """Rounds `mean + offset` to the grid. Their plain sum would blur the edges of 16-bit levels."""

    def rounded(level: Any) -> Any:
        return ops.cast(ops.clip(ops.round(level), 0, top), "int32")

    start = rounded((mean + 1) * (top / 2))
    coarse, fine = place(start, top, mean.dtype)
    steps = ops.round((mean - coarse - fine + offset) * (top / 2))
    return rounded(ops.cast(start, mean.dtype) + steps)
