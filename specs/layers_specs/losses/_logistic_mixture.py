"""The discretized logistic mixture as plain maths, and the cases that its specs share."""

from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Shape, choice

ValueRange = tuple[float, float] | None

_RANGES = [None, (-1, 1), (-32768, 32767), (0.25, 0.75)]
_BEYOND_FLOAT32 = 10**8


class Mixture(NamedTuple):
    """`logits[..., k]`, `means[..., k, c]`, `log_scales[..., k, c]`, `coupling[..., k, c, d]`."""

    logits: Array
    means: Array
    log_scales: Array
    coupling: Array


def read_mixture(
    y_pred: Array, channels: int, levels: int, layout: str, log_scale_min: float | None
) -> Mixture:
    """Reads the parameters. `coupling` is the factor of channel `d` in the mean of channel `c`."""
    pairs = [(c, d) for c in range(channels) for d in range(c)]
    components = y_pred.shape[-1] // (1 + 2 * channels + len(pairs))
    each = (*y_pred.shape[:-1], components)
    logits, rest = y_pred[..., :components], y_pred[..., components:]
    if layout.lower() == "t2t":
        blocks = np.split(rest, [components * channels, 2 * components * channels], axis=-1)
        means, log_scales = (block.reshape(*each, channels) for block in blocks[:2])
        coefficients = blocks[2].reshape(*each, len(pairs))
    else:
        by_channel = rest.reshape(*each[:-1], 3, 3, components)
        means, log_scales, coefficients = (by_channel[..., i, :].swapaxes(-1, -2) for i in range(3))
    coupling = np.zeros((*each, channels, channels))
    for index, (c, d) in enumerate(pairs):
        coupling[..., c, d] = np.tanh(coefficients[..., index])
    floor = -7 - np.log((levels - 1) / 255) if log_scale_min is None else log_scale_min
    return Mixture(logits, means, np.maximum(log_scales, floor), coupling)


def label_of(level: Array, levels: int, value_range: ValueRange) -> Array:
    """Returns the label that stands for each level."""
    low, high = value_range or (0, levels - 1)
    return low + level * (high - low) / (levels - 1)


def nats(
    y_true: Array,
    y_pred: Array,
    levels: int,
    value_range: ValueRange,
    layout: str,
    log_scale_min: float | None,
) -> Array:
    """Returns the negative log-probability of each position."""
    low, high = value_range or (0, levels - 1)
    level = np.round((y_true.astype(np.float64) - low) / (high - low) * (levels - 1))[..., None, :]
    x, half_bin = 2 * level / (levels - 1) - 1, 1 / (levels - 1)
    mixture = read_mixture(y_pred, y_true.shape[-1], levels, layout, log_scale_min)
    means = mixture.means + (mixture.coupling * x[..., None, :]).sum(-1)
    a = (x + half_bin - means) * np.exp(-mixture.log_scales)
    b = (x - half_bin - means) * np.exp(-mixture.log_scales)
    # sigmoid(a) - sigmoid(b) = sinh((a - b) / 2) / (2 cosh(a / 2) cosh(b / 2))
    between = (
        _log_2_sinh_of_exp(np.log(half_bin) - mixture.log_scales)
        - np.logaddexp(a / 2, -a / 2)
        - np.logaddexp(b / 2, -b / 2)
    )
    below, above = -np.logaddexp(0, -a), -np.logaddexp(0, b)
    log_probability = np.select([level == 0, level == levels - 1], [below, above], between)
    logits = mixture.logits - mixture.logits.max(-1, keepdims=True)
    log_weights = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    return -np.logaddexp.reduce(log_weights + log_probability.sum(-1), axis=-1)


def _log_2_sinh_of_exp(log_r: Array) -> Array:
    r = np.exp(np.maximum(log_r, -40))
    return np.where(log_r < -40, np.log(2) + log_r, r + np.log(-np.expm1(-2 * r)))


def _labels(
    rng: np.random.Generator, shape: Shape, levels: int, value_range: ValueRange, label_dtype: str
) -> Array:
    anywhere = rng.integers(int(levels), size=shape)
    near_an_end = rng.choice([0, 1, levels - 2, levels - 1], size=shape)
    level = np.where(rng.random(shape) < 0.4, near_an_end, anywhere)
    return label_of(level, levels, value_range).astype(label_dtype)


def _label_dtypes(levels: int, value_range: ValueRange) -> st.SearchStrategy[str]:
    if value_range is not None and value_range[0] == _BEYOND_FLOAT32:
        return st.just("int32")
    if value_range is not None:
        fits_float16 = levels <= 256 and value_range[0] < 0
        return choice("float32", "float64", "float16" if fits_float16 else "float32")
    return choice("int32", "float32", "int64", "uint8" if levels <= 256 else "uint16")


def _filled_with(label: float) -> Any:
    return lambda shape: np.full(shape, label, np.float32)


MIXTURE_CASES: dict[str, Any] = {
    "channels": choice(1, 3, 2, 3, 4, 6),
    "components": choice(1, 2, 3),
    "parameters": lambda channels, components: (
        components * (1 + 2 * channels + channels * (channels - 1) // 2)
    ),
    "levels": choice(256, 2, 5.0, 65536),
    "value_range": choice(*_RANGES),
    "layout": lambda channels: (
        choice("t2t", "pixelcnn++", "PixelCNN++") if channels == 3 else "T2T"
    ),
    "log_scale_min": choice(None, -0.5, -12.0),
}
LOSS_CASES = {
    **MIXTURE_CASES,
    "value_range": lambda levels: choice(*_RANGES, (_BEYOND_FLOAT32, _BEYOND_FLOAT32 + levels - 1)),
    "label_dtype": _label_dtypes,
    "y_true": _labels,
}

MIXTURE_RAISES: dict[str, list[dict[str, Any]]] = {
    "`levels` is not": [
        {"levels": 1, "value_range": None},
        {"levels": 65537},
        {"levels": 2.5},
    ],
    "`value_range` is not": [
        {"value_range": bad} for bad in [(1, -1), (1, 1), (0, float("inf")), (0, 1, 2), 255]
    ],
    "`layout` is unknown": [{"layout": "pixelcnn"}, {"layout": "pixelcnn++", "channels": 2}],
    "`log_scale_min` is not": [{"log_scale_min": bad} for bad in [float("nan"), -50.5, 50.5]],
    "last axis of `y_pred`": [{"channels": 3, "parameters": bad} for bad in [11, 0]],
}
LOSS_RAISES = {
    **{
        clause: [{"y_true": _filled_with(0), "label_dtype": None, **rules} for rules in triggers]
        for clause, triggers in MIXTURE_RAISES.items()
    },
    "off the grid or out of range": [
        {"levels": levels, "value_range": value_range, "y_true": _filled_with(label)}
        for levels, value_range, label in [
            (256, None, 0.5),
            (256, None, 1e-4),
            (256, None, 256),
            (256, None, -1),
            (256, None, float("nan")),
            (256, (-1, 1), 0.0),
            (256, (-1, 1), 255),
            (256, (0, 255), 0.002),
            (65536, (-32768, 32767), 0.025),
        ]
    ],
}
