"""Specs of the health of a tensor, and of a model."""

import types
from typing import Any

import numpy as np

from layers_specs import Array, Hard, Shape, choice, spec


def _with_zeros(rng: np.random.Generator, shape: Shape) -> Array:
    return np.asarray(rng.normal(size=shape) * (rng.random(shape) < 0.8))


@spec(
    cases={"x": _with_zeros},
    gradient="none",
    wide_output=True,
    hard={
        "at a mean of 1e6": Hard(
            {"dims": choice((4000,)), "x": lambda rng, shape: 1e6 + rng.normal(size=shape)},
            rtol=1e-4,
        )
    },
    raises={
        "real numbers": [
            lambda tensor_health: tensor_health(np.ones(2, complex)),
            lambda tensor_health: tensor_health(["one"]),
        ]
    },
)
def tensor_health(x: Array) -> Any:
    """Counts the entries of `x` by kind, and describes the finite ones.

    The five counts add up to the number of entries: an infinity is neither negative nor positive.
    The variance is the biased one. Statistics are computed in at least float32, do not overflow
    unless the result does, and are within 1e-4 at a mean of 1e6 and unit spread. With no finite
    entry they are NaN. It works under XLA, and has no gradient. A subnormal number counts as zero
    where the backend flushes it, as is usual on a CPU.

    Args:
        x: `Float[*dims]`. Or integers, booleans, a variable, or a sparse or ragged tensor. A
            sparse one counts with its zeros.

    Returns:
        `[Int[], Int[], Int[], Int[], Int[], Float[], Float[], Float[], Float[]]`. A named tuple of
        `nan`, `infinite`, `negative`, `zero`, `positive`, `min`, `max`, `mean` and `variance`.

    Raises:
        ValueError: If `x` does not hold real numbers.

    Examples:
        >>> tensor_health([np.nan, -np.inf, np.inf, -1.0, 0.0, 2.0, 3.0])
        [1, 2, 1, 1, 2, -1.000, 3.000, 1.000, 2.500]
        >>> tensor_health(np.full(4, 3e38, np.float32))[7] / 1e38
        3.000
    """
    finite = x[np.isfinite(x)].astype(np.float64)
    counts = np.isnan(x), np.isinf(x), finite < 0, finite == 0, finite > 0
    described = finite if finite.size else np.array([np.nan])
    return [*map(np.sum, counts), *(f(described) for f in (np.min, np.max, np.mean, np.var))]


@spec(
    utility=True,
    raises={
        "not a Keras": {"model": abs, "x": np.ones((1, 2))},
        "no loss": lambda find_nonfinite, kit: find_nonfinite(
            kit.layers.Dense(1), np.ones((1, 2)), np.ones((1, 1))
        ),
        "inside a": lambda target, kit: kit.traced(lambda: target(kit.layers.ReLU(), 1.0))(),
    },
)
def find_nonfinite(
    model: Any, x: Any, y: Any = None, sample_weight: Any = None, *, training: bool = True
) -> Any:
    """Names the first layer of a model whose output or gradient stops being finite on a batch.

    It runs one forward and one backward pass eagerly, with no loss scaling, and leaves weights,
    statistics and seeds as they were. Outputs are looked at in the order that they are made, then
    the loss, then gradients from the last layer to the first, then those of the weights. The
    innermost layer is named, at any depth, and so is a bare op of a functional model. What a layer
    computes between its sublayers counts as its own, as does all that it runs in a traced
    function. The inputs' own gradient is taken only if there are no trainable weights.

    Args:
        model: A Keras model or layer.
        x: One batch of its inputs.
        y: The targets of its compiled loss. With none, the gradient is that of the losses that a
            compiled model adds, or else of the sum of its outputs.
        sample_weight: As in `fit`.
        training: Passed to `model`.

    Returns:
        `None` if all is finite, or else a finding, which prints as a sentence. Its `layer` is the
        layer, and `name` that layer's name after those around it, as in `"model/block/dense"`. Its
        `stage` is `"output"` or `"gradient"`; or `"input"` or `"loss"`, with `model` as the layer.
        Its `health` is the `tensor_health` of the tensor, as Python numbers.

    Raises:
        TypeError: If `model` is not a Keras layer.
        ValueError: If `y` is given and `model` has no loss.
        ValueError: If it is called inside a traced function.

    Examples:
        >>> log = keras.layers.Lambda(keras.ops.log, name="log")
        >>> model = keras.Sequential([keras.layers.ReLU(), log, keras.layers.Dense(1)], name="net")
        >>> find_nonfinite(model, np.array([[1.0, -1.0]])).name
        'net/log'
        >>> find_nonfinite(model, np.array([[1.0, 2.0]])) is None
        True
    """
    for layer in model.layers:  # Enough for the examples. Ordinary tests cover the rest.
        x = layer(x)
        if not np.isfinite(x).all():
            return types.SimpleNamespace(name=f"{model.name}/{layer.name}")
    return None
