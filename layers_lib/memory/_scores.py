"""A compiled model's loss and accuracy, from its hidden states, a chunk of the logits at a time."""

from typing import Any

import keras
from keras import ops

from layers_lib._backends import backend
from layers_lib._backends.private_keras.attachments import get_mask
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.masks import alias, with_mask
from layers_lib._core.shapes import with_shape
from layers_lib._core.tensors import as_tensor
from layers_lib.losses import _projections, _weighting
from layers_lib.losses.chunked_cross_entropy import checked_options
from layers_lib.losses.cross_entropy import CrossEntropyLoss

_CHUNK_SIZE = 512
_MOST_LOGITS = 2**23
_ACCURACIES = ("accuracy", "acc", "sparse_categorical_accuracy")


class Vocabulary(keras.Layer):
    """Stands for a model's last layer, `projector`: a `Dense` or an embedding."""

    def __init__(self, projector: Any, words: int) -> None:
        super().__init__(autocast=False, dtype=wide_dtype(projector.compute_dtype))
        self.projector, self.words = projector, words
        self.built = True

    def call(self, hidden: Any, labels: Any = None, options: Any = None) -> Any:
        """Returns each position's nats and whether it counts, or with no labels its best word."""
        projection = self._projection()
        if labels is not None:
            return projection.losses(labels, hidden, get_mask(hidden), options)
        rows = ops.stop_gradient(ops.reshape(hidden, [-1, hidden.shape[-1]]))

        def visit(state: Any, start: Any, size: Any) -> Any:
            chunk = ops.slice(rows, [start, 0 * start], [size, rows.shape[1]])
            return state, [ops.cast(ops.argmax(projection.logits(chunk), -1), "int32")]

        size, like = max(_MOST_LOGITS // self.words, 1), [ops.zeros([1], "int32")]
        with backend.gradients.unrecorded():
            best = backend.loops.fold(visit, [], ops.shape(rows)[0], size, like)[1][0]
        return with_shape(ops.reshape(best, ops.shape(hidden)[:-1]), hidden.shape[:-1])

    def compute_mask(self, hidden: Any, previous_mask: Any) -> None:
        return None

    def _projection(self) -> Any:
        layer, dtype = self.projector, self.compute_dtype
        if not isinstance(layer, keras.layers.Dense):
            return _projections.projection_of(layer, None, dtype)
        bias = None if layer.bias is None else as_tensor(layer.bias, dtype)
        return _projections.Table(ops.transpose(as_tensor(layer.kernel, dtype)), bias)


class ChunkedLoss(keras.losses.Loss):
    """`loss`, given the hidden states in place of the logits."""

    def __init__(self, loss: Any, vocabulary: Vocabulary) -> None:
        self._is_ours = type(loss) is CrossEntropyLoss
        is_stock = type(loss) is keras.losses.SparseCategoricalCrossentropy
        config = loss.get_config() if self._is_ours or is_stock else {}
        if not (self._is_ours or (config.get("from_logits") and config.get("axis", -1) == -1)):
            raise ValueError(
                "This `loss` cannot be computed in chunks. Compile the model with "
                "`SparseCategoricalCrossentropy(from_logits=True)` or `CrossEntropyLoss`. "
                f"Received: loss={loss!r}"
            )
        super().__init__(loss.name, loss.reduction, vocabulary.compute_dtype)
        self._vocabulary = vocabulary
        self._options = checked_options(
            config.get("label_smoothing", 0),
            config["ignore_class"],
            config.get("convention", "keras"),
            config.get("subtract_entropy", False),
            _CHUNK_SIZE,
        )

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if not self._is_ours:  # Keras's own reduction, whatever it makes of weights and masks.
            return super().__call__(y_true, y_pred, sample_weight)
        losses, counted = self._score(y_true, y_pred)
        return _weighting.reduce(losses, sample_weight, counted, self.reduction)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        losses, counted = self._score(y_true, y_pred)
        return losses if self._options["ignore_class"] is None else with_mask(losses, counted)

    def _score(self, labels: Any, hidden: Any) -> Any:
        labels = as_tensor(labels)
        labels = labels[..., 0] if labels.ndim == hidden.ndim and labels.shape[-1] == 1 else labels
        return self._vocabulary(hidden, labels=alias(labels), options=self._options)


def accuracies(given: Any) -> list[Any]:
    """Returns a metric of the best words for each of a compiled model's metrics of its logits."""
    found = []
    for metric in keras.tree.flatten(given or []):
        is_named = isinstance(metric, str) and metric in _ACCURACIES
        if not (is_named or type(metric) is keras.metrics.SparseCategoricalAccuracy):
            raise ValueError(
                "Of `metrics`, only an accuracy can be computed in chunks. Compile the model "
                f"without this one. Received: {getattr(metric, 'name', metric)!r}"
            )
        found.append(keras.metrics.Accuracy(metric if is_named else metric.name))
    return found
