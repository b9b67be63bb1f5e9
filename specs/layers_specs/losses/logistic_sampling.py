"""Spec of the discretized logistic mixture's sampler."""

import numpy as np

from layers_specs import Array, choice, spec
from layers_specs.losses._logistic_mixture import (
    MIXTURE_CASES,
    MIXTURE_RAISES,
    ValueRange,
    label_of,
    read_mixture,
)


def _on_the_grid(outputs: Array, levels: int, value_range: ValueRange) -> bool:
    low, high = value_range or (0, levels - 1)
    level = (np.asarray(outputs, np.float64) - low) / (high - low) * (levels - 1)
    nearest = np.clip(np.round(level), 0, levels - 1)
    return bool(np.all(np.abs(level - nearest) <= (0 if value_range is None else 0.01)))


@spec(
    cases={**MIXTURE_CASES, "temperature": choice(1.0, 0.5, 2.0)},
    raises={
        **MIXTURE_RAISES,
        "last axis of `y_pred`": [
            *MIXTURE_RAISES["last axis of `y_pred`"],
            lambda target: target(np.zeros(()), 1),
        ],
        "`channels` is not": lambda target: target(np.zeros((1, 3)), 0),
        "`temperature` is negative": [{"temperature": -1.0}, {"temperature": float("inf")}],
        "`seed` is none of": [
            lambda target: target(np.zeros((1, 3)), 1, seed="7"),
            lambda target: target(np.zeros((1, 3)), 1, seed=0.5),
            lambda target: target(np.zeros((1, 3)), 1, seed=np.zeros(3, int)),
        ],
    },
    ensures={"lie on the grid": _on_the_grid},
    gradient="none",
    random=True,
    wide_output=True,
)
def sample_discretized_mix_logistic(
    y_pred: Array,
    channels: int,
    *,
    temperature: float = 1.0,
    seed: int | None = None,
    levels: int = 256,
    value_range: ValueRange = None,
    layout: str = "t2t",
    log_scale_min: float | None = None,
) -> Array:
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
    rng = np.random.default_rng(seed)
    mixture = read_mixture(y_pred, channels, levels, layout, log_scale_min)
    component = (mixture.logits + temperature * rng.gumbel(size=mixture.logits.shape)).argmax(-1)
    chosen = (*np.indices(component.shape), component)
    means, coupling = mixture.means[chosen], mixture.coupling[chosen]
    with np.errstate(over="ignore"):
        noise = temperature * np.exp(mixture.log_scales[chosen]) * rng.logistic(size=means.shape)
    level = np.zeros(means.shape)
    for c in range(channels):
        earlier = (coupling[..., c, :] * (2 * level / (levels - 1) - 1)).sum(-1)
        x = np.clip(means[..., c] + earlier + noise[..., c], -1, 1)
        level[..., c] = np.round((x + 1) / 2 * (levels - 1))
    undefined = np.isnan(y_pred).any(-1, keepdims=True)
    return np.where(undefined, np.nan, label_of(level, levels, value_range))
