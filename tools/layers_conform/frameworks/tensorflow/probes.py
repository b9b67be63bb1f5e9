"""The probe blocks that can only be written in TensorFlow's terms."""

import types
from typing import Any

import keras
import tensorflow as tf

from layers_conform.frameworks.keras.laws import probes
from layers_conform.frameworks.keras.laws.probes import CONFIDENCE, Block


class BareSoftmaxBlock(Block):
    """Like `SoftmaxBlock`, with ops behind which Keras finds the logits only in a graph."""

    def call(self, inputs: Any) -> Any:
        self.add_loss(tf.reduce_mean(keras.losses.binary_crossentropy(inputs * 0, inputs)))
        return tf.nn.softmax(CONFIDENCE * self.transform(inputs))


def confident_sigmoid(x: Any) -> Any:
    return tf.sigmoid(2 * CONFIDENCE * x)


class ClosureBlock(Block):
    """Uses what is not among its arguments or weights, some of it inside `tf.cond`.

    It also reads a lookup table, a variable that holds a NaN, and a weight inside a `tf.function`.

    Attributes:
        computed: A tensor from earlier in the same step.
        outside: A tensor and a plain `tf.Variable` from before any graph was traced.
    """

    computed: Any = 1.0

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.outside = types.SimpleNamespace(tensor=tf.constant(1.5), variable=tf.Variable(0.5))
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["key"], [0.7]), 0.0)
        self.look_up = lambda: table.lookup(tf.constant("key"))
        partly_nan = tf.Variable([1.0, float("nan")], trainable=False)
        self.one = lambda: partly_nan.read_value()[0]
        self.traced = tf.function(lambda x: tf.cos(x @ self.kernel), autograph=False)

    def call(self, inputs: Any) -> Any:
        outputs = self.transform(inputs) * self.computed * self.outside.tensor
        outputs += self.traced(inputs) * self.look_up() * self.one()
        shift = tf.cond(
            tf.reduce_sum(inputs**2) > 0,
            lambda: tf.reduce_sum(self.kernel) * self.outside.tensor,
            lambda: tf.zeros(()),
        )
        return outputs + tf.sin(shift * self.outside.variable)


class PoolingBlock(Block):
    """Waits for the other replicas, as synchronized batch norm does."""

    def call(self, inputs: Any) -> Any:
        outputs, replicas = self.transform(inputs), tf.distribute.get_replica_context()
        if replicas is None:
            return outputs
        return tf.sin(outputs) + replicas.all_reduce("mean", tf.reduce_mean(outputs))


class ArgumentsBlock(probes.ArgumentsBlock):
    def more_outputs(self, outputs: Any, scale: Any) -> dict[str, Any]:
        ragged = tf.RaggedTensor.from_row_lengths(tf.sin(outputs), [1, 0, 2])
        return {"ragged": ragged, "complex": tf.complex(outputs, scale)}
