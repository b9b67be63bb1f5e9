"""Training a language model in little memory."""

import contextlib
import functools
from typing import Any

import keras

from layers_lib._backends.private_keras.attachments import get_mask
from layers_lib._backends.private_keras.models import inputs_of, last_call
from layers_lib._core.masks import alias, with_mask
from layers_lib.memory._preprocessing import Preprocessing
from layers_lib.memory._scores import ChunkedLoss, Vocabulary, accuracies
from layers_lib.memory.model import RecomputedModel, graph_of

_OF_THE_MODEL = (
    "generate",
    "load_weights",
    "predict",
    "predict_on_batch",
    "preprocess_samples",
    "save",
    "save_weights",
)


class _Trainer(keras.Model):
    """Its call gives the hidden states, and for the metrics each position's best word."""

    def __init__(self, model: Any, body: Any, vocabulary: Vocabulary) -> None:
        super().__init__(name=model.name, autocast=False)
        self._model = lambda: model  # Keras would take over the metrics of a model that it tracks.
        self._body, self._vocabulary = body, vocabulary
        self._keeps_the_mask = isinstance(vocabulary.projector, keras.layers.Dense)
        for name in _OF_THE_MODEL:
            if hasattr(model, name):
                setattr(self, name, functools.partial(self._delegated, name))
        given = keras.saving.deserialize_keras_object(
            {
                k: v
                for k, v in model.get_compile_config().items()
                if k.endswith(("metrics", "weights"))
            }
        )
        loss = ChunkedLoss(model.loss, self._vocabulary)
        metrics = {name: accuracies(given[name]) for name in ("metrics", "weighted_metrics")}
        self._has_metrics = any(metrics.values())
        self.built = True
        super().compile(
            model.optimizer,
            loss,
            given["loss_weights"],
            **{name: each or None for name, each in metrics.items()},
            run_eagerly=model.run_eagerly,
            steps_per_execution=model.steps_per_execution,
            jit_compile=model.jit_compile,
            auto_scale_loss=False,  # The model's optimizer has that already, if it is to.
        )

    def compile(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Compile the model itself, and give that to `low_memory_trainer` again.")

    def _delegated(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._model(), name)(*args, **kwargs)

    @property
    def trainable_variables(self) -> list[Any]:
        """In the model's order, by which its optimizer knows them."""
        return list(self._model().trainable_variables)

    @property
    def trainable_weights(self) -> list[Any]:
        return list(self._model().trainable_weights)

    def call(self, inputs: Any, training: bool = False) -> dict[str, Any]:
        hidden = self._body(inputs, training=training)
        hidden = hidden if self._keeps_the_mask else alias(hidden)
        if not self._has_metrics:
            return {"hidden": hidden}
        # Not in the metric, which Keras computes after it has updated the weights.
        return {"hidden": hidden, "best": with_mask(self._vocabulary(hidden), get_mask(hidden))}

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # `call` has attached them.

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        return super().compute_loss(x, y, y_pred["hidden"], sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return super().compute_metrics(x, y, y_pred.get("best"), sample_weight)


class _TaskTrainer(_Trainer, Preprocessing):
    """That of a KerasHub task."""


def _is_a_projection(layer: Any, keywords: Any) -> bool:
    if type(layer) is keras.layers.Dense:
        is_plain = layer.activation is keras.activations.linear and not layer.quantization_mode
    else:
        is_plain = isinstance(layer, keras.layers.Embedding) and keywords.get("reverse") is True
    return is_plain and layer.activity_regularizer is None


def low_memory_trainer(model: keras.Model) -> keras.Model:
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
    graph = graph_of(model)
    if graph is None or not model.compiled:
        raise TypeError(
            "`model` must be a compiled functional or Sequential model, with no code or weights "
            "beyond its graph. In a subclass, use `Recompute` and `CrossEntropyHead`. "
            f"Received: model={model!r}"
        )
    outputs = graph.outputs
    projector, hidden, keywords = last_call(outputs[0])
    if len(outputs) > 1 or not _is_a_projection(projector, keywords):
        raise ValueError(
            "`model` must have one output, from an unquantized `Dense` with no activation or an "
            f"embedding called with `reverse=True`. Received: outputs from {projector!r}"
        )
    body = RecomputedModel(inputs_of(graph), hidden, name="body")
    body.dtype_policy = model.dtype_policy
    kind = _TaskTrainer if hasattr(model, "preprocess_samples") else _Trainer
    strategy = getattr(model, "distribute_strategy", None)  # A model trains where it was made.
    with strategy.scope() if strategy else contextlib.nullcontext():
        return kind(model, body, Vocabulary(projector, outputs[0].shape[-1]))
