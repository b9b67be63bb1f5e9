"""The spec of training a language model in little memory."""

from typing import Any

from layers_specs import Kit, spec

_LOSS = "sparse_categorical_crossentropy"


def _model(kit: Kit, last: Any, **compiled: Any) -> Any:
    model = kit.sequential(kit.symbolic([2]), kit.layers.Dense(2), last)
    if compiled:
        model.compile(**compiled)
    return model


@spec(
    utility=True,
    raises={
        "is not compiled": [
            lambda target, kit: target(kit.layers.Dense(2)),
            lambda target, kit: target(_model(kit, kit.layers.Dense(3))),
        ],
        "does not end in": [
            lambda target, kit: target(_model(kit, kit.layers.ReLU(), loss=_LOSS)),
            lambda target, kit: target(_model(kit, kit.layers.Dense(3, "softmax"), loss=_LOSS)),
        ],
        "cannot be computed in chunks": [
            lambda target, kit: target(_model(kit, kit.layers.Dense(3), loss="mse")),
            lambda target, kit, CrossEntropyLoss: target(
                _model(kit, kit.layers.Dense(3), loss=CrossEntropyLoss(), metrics=["mae"])
            ),
        ],
    },
)
def low_memory_trainer(model: Any) -> Any:
    """Returns a model that trains `model` with its blocks recomputed, and never holds all logits.

    It shares the weights, the optimizer and any preprocessor of `model`, so its `fit` trains
    `model`, with the same loss, accuracy and gradients. What comes before the projection onto the
    vocabulary runs as in `recompute_model`, and the loss as in `chunked_cross_entropy`.

    Its `predict`, `generate`, `save`, `save_weights` and `load_weights` are those of `model`. It
    cannot be compiled: after `enable_lora`, say, compile `model` again and make a new one.

    Args:
        model: A compiled functional or Sequential model, such as a KerasHub `CausalLM`. Its last
            call is a `Dense` with no activation, or an embedding with `reverse=True`. Its loss is
            `SparseCategoricalCrossentropy(from_logits=True)` or `CrossEntropyLoss`, and any metric
            is an accuracy.

    Returns:
        A compiled `keras.Model`.

    Raises:
        TypeError: If `model` is not compiled, or `recompute_model` would refuse it.
        ValueError: If `model` does not end in one such projection.
        ValueError: If its `loss`, or one of its `metrics`, cannot be computed in chunks.

    Examples:
        >>> words = keras.layers.Dense(4, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), words])
        >>> model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        >>> low_memory_trainer(model).evaluate(np.ones((1, 2)), np.array([3]), verbose=0)
        1.386
    """
    return model
