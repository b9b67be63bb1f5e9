"""The spec of recomputing a model that already exists."""

from typing import Any

from layers_specs import spec


@spec(
    utility=True,
    raises={
        "neither functional nor": [
            lambda recompute_model, kit: recompute_model(kit.layers.Dense(2)),
            lambda recompute_model, kit: recompute_model(kit.sequential(kit.layers.Dense(2))),
        ]
    },
)
def recompute_model(model: Any) -> Any:
    """Returns a model that shares the layers of `model` and recomputes between its cut points.

    The graph is cut where few values cross, such as between residual blocks, so as to minimize
    what is kept plus what the largest segment needs. A large nested model is cut in its turn.
    Each segment runs once more in the backward pass, as in `recompute_grad` and within its limits.

    The result is a functional model with the same layers, weights, inputs and outputs, so training
    it trains `model`, and weight files fit both. It saves and loads, and is not yet compiled.

    Args:
        model: A functional model, or a Sequential one that is built.

    Returns:
        A `keras.Model`.

    Raises:
        TypeError: If `model` is neither functional nor a built Sequential, or has its own `call`,
            training step or weights beyond those of its graph.

    Examples:
        >>> dense = keras.layers.Dense(1, kernel_initializer="ones")
        >>> recompute_model(keras.Sequential([keras.Input((2,)), dense]))(np.array([[1.0, 2.0]]))
        [[3.000]]
    """
    return model
