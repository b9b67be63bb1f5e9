"""The discretized logistic mixture's loss, as a function, a Keras loss and a metric."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from layers_lib._backends.private_keras.attachments import get_mask, mark_lower_is_better
from layers_lib._core.dtypes import float_dtype, wide_dtype
from layers_lib._core.shapes import can_be_equal, shape_of, sizes_agree, with_checked_shape
from layers_lib._core.symbolic import accepts_keras_tensors, as_written
from layers_lib._core.tensors import as_tensor, largest, leading, passed
from layers_lib.losses import _weighting
from layers_lib.losses._logistic_likelihood import negative_log_likelihood
from layers_lib.losses.logistic_mixture import Mixture


@keras.saving.register_keras_serializable(package="layers_lib")
@accepts_keras_tensors
def discretized_mix_logistic_loss(
    y_true: Any,
    y_pred: Any,
    *,
    levels: int = 256,
    value_range: Sequence[float] | None = None,
    layout: str = "t2t",
    log_scale_min: float | None = None,
) -> Any:
    """Returns the negative log-likelihood of quantized values under a mixture of logistics.

    The levels lie evenly on [-1, 1], `2h` apart. A component gives the level at `x` the
    probability

    `sigmoid((x + h - mean) / scale) - sigmoid((x - h - mean) / scale)`

    and the lowest and highest levels also take the tails beyond them, so that the probabilities
    sum to 1. A component's probability of a position is the product over its channels, where a
    channel's mean is shifted by `tanh(coefficient) * x` for each earlier channel. The components
    are weighted by `softmax(logits)`.

    Nothing is approximated, and gradients stay finite. The result is right to float32 precision
    far into the tails, at 65,536 levels and at any scale.

    Args:
        y_true: `Num[*positions channels]`. The labels: whole levels from 0 to `levels - 1`, in
            any numeric dtype, unless there is a `value_range`.
        y_pred: `Float[*positions parameters]`. The mixture, arranged as `layout` says.
            `mix_logistic_parameter_count` gives the size of the last axis.
        levels: How many values a channel can take.
        value_range: The labels of the lowest and highest levels, such as `(-1, 1)` for scaled
            images or `(-32768, 32767)` for audio. Labels may then be off the grid by rounding
            error. Means and scales always refer to [-1, 1].
        layout: For `K` components and `C` channels, `"t2t"` is `K` logits, `K x C` means,
            `K x C` log-scales and `K x C(C-1)/2` coefficients, each block component-major.
            `"pixelcnn++"` is `K` logits, then three blocks of `K` means, `K` log-scales and `K`
            coefficients. In order, coefficients add channel 0 to the mean of 1, then 0 and 1 to
            the mean of 2, and so on.
        log_scale_min: The floor of the log-scales. `None` means `-7 - ln((levels - 1) / 255)`,
            which lets a component be equally sure of one level however many there are.

    Returns:
        `Float[*positions]`. Nats, summed over channels, in at least float32.

    Raises:
        ValueError: If `levels` is not a whole number from 2 to 65,536.
        ValueError: If `value_range` is not a finite, ascending pair.
        ValueError: If `layout` is unknown, or is `"pixelcnn++"` without three channels.
        ValueError: If `log_scale_min` is not a number from -50 to 50.
        ValueError: If the last axis of `y_pred` does not hold a whole number of components.
        ValueError: If `y_true` and `y_pred` do not have the same positions.
        ValueError: If `y_true` has no channels, or an unknown number of them.
        InvalidArgumentError: If a label in `y_true` is off the grid or out of range. Under XLA,
            that position's loss is NaN.

    Examples:
        >>> discretized_mix_logistic_loss([[128], [0]], np.zeros((2, 3)))
        [6.23442, 1.31040]
        >>> discretized_mix_logistic_loss(
        ...     [[32766]], np.zeros((1, 3)), levels=65536, value_range=(-32768, 32767)
        ... )
        [12.0237]

    References:
        Salimans, Karpathy, Chen and Kingma, 2017, "PixelCNN++", arXiv:1701.05517.
    """
    return _nats(y_true, y_pred, Mixture(levels, value_range, layout, log_scale_min))


@keras.saving.register_keras_serializable(package="layers_lib")
class DiscretizedMixLogisticLoss(keras.losses.Loss):
    """The mean of `discretized_mix_logistic_loss` over unmasked positions, in nats.

    `loss = sum(sample_weight * nats) / count`, over the unmasked positions. Labels are never
    rounded to the dtype policy, and whatever masked positions hold is ignored. Keras's `name`
    and `dtype` arguments are accepted too.

    The mean is over the whole batch, however replicas share it. Under a `Strategy`, what they
    return adds up to it, so call it outside any traced function or loop that is inside
    `strategy.run`. Under `DistributedDataParallel`, each process returns all of it in training.

    Args:
        levels: How many values a channel can take.
        value_range: The labels of the lowest and highest levels. `None` means 0 and `levels - 1`.
        layout: `"t2t"` or `"pixelcnn++"`, as in `discretized_mix_logistic_loss`.
        log_scale_min: The floor of the log-scales. `None` means `-7 - ln((levels - 1) / 255)`.
        reduction: As in Keras: `"sum"` does not divide, `"mean_with_sample_weight"` divides by the
            unmasked weights' sum, and `None` gives each position's weighted loss.

    Call arguments:
        y_true: `Num[batch *positions channels]`. The labels.
        y_pred: `Float[batch *positions parameters]`. The mixture.
        sample_weight: `Float[batch *positions]`, or only its leading axes, such as one weight for
            each example. A further axis of size 1 is ignored, as in Keras.
        mask: `Bool[batch *positions]`. The Keras mask of `y_pred`.

    Returns:
        `Float[]`, in at least float32. It is 0 if no position is real.

    Raises:
        ValueError: If `levels` is not a whole number from 2 to 65,536.
        ValueError: If `value_range` is not a finite, ascending pair.
        ValueError: If `layout` is unknown, or is `"pixelcnn++"` without three channels.
        ValueError: If `log_scale_min` is not a number from -50 to 50.
        ValueError: If the last axis of `y_pred` does not hold a whole number of components.
        ValueError: If `sample_weight` does not match the leading axes of `y_pred`.
        InvalidArgumentError: If an unmasked label in `y_true` is off the grid or out of range.
            Under XLA, the loss is NaN.

    Examples:
        >>> DiscretizedMixLogisticLoss()(np.array([[128], [0]]), np.zeros((2, 3)))
        3.7724
        >>> DiscretizedMixLogisticLoss(reduction=None)(
        ...     np.array([[[128], [0]], [[0], [0]]]), np.zeros((2, 2, 3)), np.array([1.0, 2.0])
        ... )
        [[6.2344, 1.3104], [2.6208, 2.6208]]
        >>> weights = np.array([[1.0], [3.0]])
        >>> DiscretizedMixLogisticLoss()(np.array([[128], [0]]), np.zeros((2, 3)), weights)
        5.0828

    References:
        Salimans, Karpathy, Chen and Kingma, 2017, "PixelCNN++", arXiv:1701.05517.
    """

    def __init__(
        self,
        *,
        levels: int = 256,
        value_range: Sequence[float] | None = None,
        layout: str = "t2t",
        log_scale_min: float | None = None,
        reduction: str | None = "sum_over_batch_size",
        **kwargs: Any,
    ) -> None:
        reduction = reduction.lower() if isinstance(reduction, str) else reduction
        super().__init__(reduction=reduction, **kwargs)
        self._mixture = Mixture(levels, value_range, layout, log_scale_min)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        # Keras's own would round the labels to `dtype`, and match weights to the last axes.
        mask = get_mask(y_pred)
        return _weighting.reduce(self.call(y_true, y_pred), sample_weight, mask, self.reduction)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return _nats(y_true, y_pred, self._mixture, get_mask(y_pred), self.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._mixture.config()}


@keras.saving.register_keras_serializable(package="layers_lib")
class BitsPerDim(keras.metrics.Metric):
    """The bits for each channel value that `discretized_mix_logistic_loss` amounts to.

    `bits = sum(sample_weight * nats) / (sum(sample_weight) * channels * ln(2))`, over the
    unmasked positions of all batches. Keras's `name` and `dtype` arguments are accepted too.

    Args:
        levels: How many values a channel can take.
        value_range: The labels of the lowest and highest levels. `None` means 0 and `levels - 1`.
        layout: `"t2t"` or `"pixelcnn++"`, as in `discretized_mix_logistic_loss`.
        log_scale_min: The floor of the log-scales. `None` means `-7 - ln((levels - 1) / 255)`.

    Call arguments:
        y_true: `Num[batch *positions channels]`. The labels.
        y_pred: `Float[batch *positions parameters]`. The mixture.
        sample_weight: `Float[batch *positions]`, or only its leading axes, such as one weight for
            each example.
        mask: `Bool[batch *positions]`. The Keras mask of `y_pred`.

    Returns:
        `Float[]`, in at least float32. It is 0 until a real position has been seen.

    Raises:
        ValueError: If `levels` is not a whole number from 2 to 65,536.
        ValueError: If `value_range` is not a finite, ascending pair.
        ValueError: If `layout` is unknown, or is `"pixelcnn++"` without three channels.
        ValueError: If `log_scale_min` is not a number from -50 to 50.
        ValueError: If the last axis of `y_pred` does not hold a whole number of components.
        ValueError: If `sample_weight` does not match the leading axes of `y_pred`.
        InvalidArgumentError: If an unmasked label in `y_true` is off the grid or out of range.
            Under XLA, the result is NaN.

    Examples:
        >>> BitsPerDim(levels=2)(np.array([[0, 1, 1]]), np.zeros((1, 10)))
        1.0000
    """

    def __init__(
        self,
        *,
        levels: int = 256,
        value_range: Sequence[float] | None = None,
        layout: str = "t2t",
        log_scale_min: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "bits_per_dim", **kwargs})
        mark_lower_is_better(self)
        self._mixture = Mixture(levels, value_range, layout, log_scale_min)
        dtype = wide_dtype(self.dtype)
        self.nats = self.add_variable((), "zeros", dtype, name="nats")
        self.dimensions = self.add_variable((), "zeros", dtype, name="dimensions")

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        mask, y_true = get_mask(y_pred), as_tensor(y_true)
        nats = _nats(y_true, y_pred, self._mixture, mask, self.dtype)
        weights = _weighting.weights_like(nats, sample_weight, mask)
        dtype = self.nats.dtype
        self.nats.assign_add(ops.cast(ops.sum(nats * weights), dtype))
        self.dimensions.assign_add(ops.cast(ops.sum(weights), dtype) * y_true.shape[-1])

    def result(self) -> Any:
        return ops.divide_no_nan(self.nats.value, self.dimensions.value * math.log(2))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._mixture.config()}


@as_written
def _nats(
    y_true: Any, y_pred: Any, mixture: Mixture, mask: Any = None, dtype: Any = "float32"
) -> Any:
    """Returns each position's loss, in at least `dtype` and float32, and 0 where masked."""
    y_true, y_pred = as_tensor(y_true), as_tensor(y_pred)
    y_pred = ops.cast(y_pred, float_dtype(y_pred.dtype))
    wide = wide_dtype(y_pred.dtype, dtype)
    channels = _channels(y_true, y_pred)
    size = mixture.checked_size(y_pred, channels)
    level = mixture.grid.levels_of(y_true)
    if mask is not None:
        real = leading("mask", as_tensor(mask, "bool"), shape_of(y_pred)[:-1])
        level, y_pred = (
            ops.where(real[..., None], x, ops.zeros((), x.dtype)) for x in (level, y_pred)
        )

    positions = ops.shape(y_pred)[:-1]

    def a_bad_label() -> list[Any]:
        return [
            largest(ops.where(level < 0, ops.cast(y_true, wide_dtype(y_true.dtype)), -math.inf))
        ]

    aligned = sizes_agree(ops.shape(y_true)[:-1], positions, _MISALIGNED)
    fine = passed(level >= 0, mixture.grid.complaint(), a_bad_label) & aligned
    level = ops.reshape(ops.where(fine, level, -1), [-1, channels])
    nats = negative_log_likelihood(level, ops.reshape(y_pred, [-1, size]), mixture, wide)
    nats = with_checked_shape(ops.reshape(nats, positions), y_pred.shape[:-1])
    return nats if mask is None else ops.where(real, nats, 0)


_MISALIGNED = (
    "`y_true` and `y_pred` must have the same positions, followed by one axis of channels and of "
    "parameters. For a single channel, pass `y_true[..., None]`. Received shapes:"
)


def _channels(y_true: Any, y_pred: Any) -> int:
    ranked = y_true.ndim and y_pred.ndim
    if not (ranked and can_be_equal(y_true.shape[:-1], y_pred.shape[:-1])):
        raise ValueError(f"{_MISALIGNED} {shape_of(y_true)} and {shape_of(y_pred)}")
    if not shape_of(y_true)[-1]:
        raise ValueError(
            "The last axis of `y_true` must hold a known number of channels, at least 1. Declare "
            f"it with `tf.ensure_shape`. Received: y_true of shape {shape_of(y_true)}"
        )
    return int(y_true.shape[-1])
