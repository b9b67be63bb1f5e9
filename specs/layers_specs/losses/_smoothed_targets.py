"""The cases and the formula that the specs of cross entropy share."""

from typing import Any

import numpy as np

from layers_specs import Array, Shape, choice


def some_labels(
    rng: np.random.Generator, shape: Shape, vocabulary: int, ignore_class: Any
) -> Array:
    labels = rng.integers(vocabulary, size=shape)
    if ignore_class is None:
        return labels
    return np.where(rng.random(shape) < 0.3, ignore_class, labels)


def constant(value: float) -> Any:
    return lambda shape: np.full(shape, value)


TARGET_CASES = {
    "label_smoothing": choice(0.0, 0.1, 1.0),
    "ignore_class": choice(None, -100, 0),
    "convention": choice("keras", "t2t"),
    "subtract_entropy": choice(False, True),
}
BAD_TARGETS: list[dict[str, Any]] = [
    {"label_smoothing": -0.1},
    {"label_smoothing": 1.5},
    {"ignore_class": 0.5},
    {"convention": "uniform"},
]
CHUNKED_CASES = {**TARGET_CASES, "chunk_size": choice(512, 3, 2, 1)}
BAD_CHUNKED_OPTIONS = [*BAD_TARGETS, {"chunk_size": 0}]


def nats(labels: Array, logits: Array, options: Any) -> Array:
    vocabulary, smoothing = logits.shape[-1], options["label_smoothing"]
    one_hot = labels[..., None] == np.arange(vocabulary)
    if options["convention"] == "keras" or vocabulary == 1:
        target = (1 - smoothing) * one_hot + smoothing / vocabulary
    else:
        target = np.where(one_hot, 1 - smoothing, smoothing / (vocabulary - 1))
    shifted = logits - logits.max(-1, keepdims=True)
    log_probability = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    if options["subtract_entropy"]:
        log_probability = log_probability - np.log(np.where(target > 0, target, 1))
    losses = -(target * np.where(target > 0, log_probability, 0)).sum(-1)
    return np.where(labels == options["ignore_class"], 0.0, losses)
