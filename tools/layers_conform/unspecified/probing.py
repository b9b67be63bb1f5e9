"""Finds out what a reference does, by calling it on a sample."""

from typing import Any

import numpy as np

from layers_conform.unspecified.oracle import Given, Oracle
from layers_specs import Array


def flat(outputs: list[Array]) -> Array:
    return np.concatenate([np.ravel(each).astype(float) for each in outputs])


def resolves_float64(oracle: Oracle, sample: Given, *, seed: bool) -> bool:
    """Whether the outputs move smoothly under a nudge to the inputs that float32 would lose."""

    def nudged(size: float) -> Array:
        def nudge(x: Any) -> Any:
            if isinstance(x, list) and x and isinstance(x[0], np.ndarray):
                return [*map(nudge, x)]
            is_float = isinstance(x, np.ndarray) and x.dtype.kind == "f"
            return x + size * np.random.default_rng(1).normal(size=x.shape) if is_float else x

        given = {name: nudge(value) for name, value in sample.items()}
        return flat(oracle.observe(given | ({"seed": 0} if seed else {})).outputs)

    try:
        start = nudged(0.0)
        if not np.allclose(start, nudged(0.0), equal_nan=True):
            return True  # Noise at inference hides the answer, and every check will report it.
        fine, coarse = ((nudged(size) - start) / size for size in (1e-10, 1e-5))
    except Exception:
        return False
    return not np.mean(abs(fine - coarse)) > 0.1 * np.mean(abs(coarse))


def changed_in_training(oracle: Oracle, sample: Given) -> set[str]:
    subject = oracle.subject(sample)
    before = {weight.name: weight.numpy() for weight in subject.weights() if not weight.trainable}
    oracle.observe(sample, training=True)
    after = {weight.name: weight.numpy() for weight in subject.weights()}
    same_shape = (name for name, value in before.items() if after[name].shape == value.shape)
    return {name for name in same_shape if not np.array_equal(after[name], before[name])}


def differentiates(oracle: Oracle, sample: Given, outputs: list[Array]) -> bool:
    """Whether its framework has gradients for it. If not, finite differences stand in."""
    cotangents = [
        np.asarray(np.random.default_rng(0).normal(size=output.shape)) for output in outputs
    ]
    try:
        gradients = oracle.observe(sample, cotangents=cotangents).gradients
    except Exception:
        return False
    return any(gradient.any() for gradient in gradients.values())
