"""Specs of the discretized logistic mixture's loss and metric."""

import dataclasses

import numpy as np

from layers_specs import Array, Hard, Loss, Metric, Shape, choice, spec
from layers_specs.losses._logistic_mixture import LOSS_CASES, LOSS_RAISES, ValueRange, nats


def _sharp_and_far_off(rng: np.random.Generator, shape: Shape) -> Array:
    logit, mean = rng.normal(size=(2, *shape[:-1]))
    return np.stack([logit, mean, rng.uniform(-14, -4, shape[:-1])], axis=-1)


def _sharp_and_close(rng: np.random.Generator, shape: Shape, y_true: Array) -> Array:
    mean = (y_true[..., 0] + rng.normal(size=shape[:-1])) * (2 / 65535) - 1
    return np.stack([np.zeros_like(mean), mean, rng.uniform(-13, -11, shape[:-1])], axis=-1)


def _very_wide(rng: np.random.Generator, shape: Shape) -> Array:
    return rng.normal(size=shape) + np.array([0, 0, 1]) * rng.choice([10, 40, 200])


_ONE_LOGISTIC = {"channels": 1, "components": 1, "log_scale_min": None, "value_range": None}


@spec(
    cases=LOSS_CASES,
    raises={
        **LOSS_RAISES,
        "same positions": [
            lambda target: target(np.zeros((2, 1, 1)), np.zeros((2, 4, 3))),
            lambda target: target(np.zeros((2, 3)), np.zeros((2, 3, 10))),
        ],
        "no channels": lambda target: target(np.zeros((2, 0)), np.zeros((2, 3))),
    },
    hard={
        "far into the tails": Hard(
            {**_ONE_LOGISTIC, "y_pred": _sharp_and_far_off}, atol=2e-6, rtol=2e-6
        ),
        "at 65,536 levels": Hard(
            {**_ONE_LOGISTIC, "levels": 65536, "y_pred": _sharp_and_close}, atol=2e-6, rtol=2e-6
        ),
        "at any scale": Hard({**_ONE_LOGISTIC, "y_pred": _very_wide}, atol=2e-6, rtol=2e-6),
    },
    wide_output=True,
)
def discretized_mix_logistic_loss(
    y_true: Array,
    y_pred: Array,
    *,
    levels: int = 256,
    value_range: ValueRange = None,
    layout: str = "t2t",
    log_scale_min: float | None = None,
) -> Array:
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
    return nats(y_true, y_pred, levels, value_range, layout, log_scale_min)


_SCORE_CASES = {
    **LOSS_CASES,
    "sample_weight": lambda rng, shape: rng.uniform(0.1, 2, shape),
}
_SCORE_RAISES = {
    **LOSS_RAISES,
    "`sample_weight` does not match": [
        {"batch": 2, "positions": (3,), "sample_weight": np.ones(shape)} for shape in [3, (2, 3, 2)]
    ],
}


_PADDING_LABELS = Hard(
    {
        "value_range": None,
        "mask": lambda rng, shape: rng.random(shape) < 0.6,
        "y_true": lambda shape, mask: np.where(mask[..., None], np.ones(shape, int), -1),
    }
)


def _weights(y_true: Array, sample_weight: Array | None, mask: Array | None) -> tuple[Array, Array]:
    """Returns whether each position is real, and its weight."""
    real = np.ones(y_true.shape[:-1], bool) if mask is None else mask
    if sample_weight is None:
        return real, real
    weights = sample_weight[..., 0] if sample_weight.ndim > real.ndim else sample_weight
    return real, (real.T * weights.T).T


@spec(
    cases={
        **_SCORE_CASES,
        "reduction": choice("sum_over_batch_size", "SUM", "mean", "mean_with_sample_weight"),
    },
    raises=_SCORE_RAISES,
    hard={"whatever masked positions hold": _PADDING_LABELS},
    wide_output=True,
)
class DiscretizedMixLogisticLoss(Loss):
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

    _: dataclasses.KW_ONLY
    levels: int = 256
    value_range: ValueRange = None
    layout: str = "t2t"
    log_scale_min: float | None = None
    reduction: str | None = "sum_over_batch_size"

    def call(
        self, y_true: Array, y_pred: Array, sample_weight: Array | None, mask: Array | None
    ) -> Array:
        real, weights = _weights(y_true, sample_weight, mask)
        each = nats(y_true, y_pred, self.levels, self.value_range, self.layout, self.log_scale_min)
        if self.reduction in (None, "none"):
            return weights * each
        divisors = {"sum": 1, "mean_with_sample_weight": weights.sum()}
        return (weights * each)[real].sum() / (
            divisors.get(str(self.reduction).lower(), real.sum()) or 1
        )


@spec(cases=_SCORE_CASES, raises=_SCORE_RAISES, wide_output=True, gradient="none")
class BitsPerDim(Metric):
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

    _: dataclasses.KW_ONLY
    levels: int = 256
    value_range: ValueRange = None
    layout: str = "t2t"
    log_scale_min: float | None = None

    def call(
        self, y_true: Array, y_pred: Array, sample_weight: Array | None, mask: Array | None
    ) -> Array:
        real, weights = _weights(y_true, sample_weight, mask)
        each = nats(y_true, y_pred, self.levels, self.value_range, self.layout, self.log_scale_min)
        dimensions = weights.sum() * y_true.shape[-1]
        return (weights * each)[real].sum() / (dimensions * np.log(2) or 1)
