"""The triggers' kit on TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_conform.frameworks.keras.kit import KerasKit
from layers_conform.frameworks.tensorflow.situations import SITUATIONS
from layers_specs._declare.kit import SituationName


class TensorFlowKit(KerasKit):
    def ragged(self, rows: Sequence[Any]) -> Any:
        return tf.ragged.constant(rows, ragged_rank=1)

    def traced(self, function: Callable[..., Any], *shapes: Sequence[int | None]) -> Any:
        # AutoGraph would add source lines to an error, where they could pass for its message.
        signature = [tf.TensorSpec(shape) for shape in shapes]
        return tf.function(function, input_signature=signature, autograph=False)

    def gradient(self, function: Callable[[], Any], variable: Any) -> Any:
        with tf.GradientTape() as tape:
            outputs = function()
        return tape.gradient(outputs, variable)

    def situations(self, name: SituationName) -> Sequence[Callable[..., Any]]:
        return SITUATIONS[name]
