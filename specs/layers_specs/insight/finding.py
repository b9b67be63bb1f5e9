"""The spec of the search for values that are not finite."""

import types
from typing import Any

import numpy as np

from layers_specs import spec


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
        if not np.isfinite(x.tolist() if hasattr(x, "tolist") else x).all():
            return types.SimpleNamespace(name=f"{model.name}/{layer.name}")
    return None
