"""Blocks for higher-order specs to wrap. Each has something that wrappers get wrong."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

_WIDENING = 32
_CONFIDENCE = 8.0


class Block(keras.Layer):
    """Weights, noise and moving statistics. Like every probe, it keeps its input's shape."""

    def __init__(self, seed: int) -> None:
        super().__init__(name=f"probe_{seed}")
        self.seed = seed
        self.calls = 0
        self.dense = keras.layers.Dense(1, kernel_initializer=self.initializer())
        self.dropout = keras.layers.Dropout(0.4, seed=seed)
        self.norm = keras.layers.BatchNormalization(momentum=0.5)

    def initializer(self) -> Any:
        return keras.initializers.RandomNormal(stddev=0.5, seed=self.seed)

    def build(self, input_shape: Any) -> None:
        self.kernel = self.add_weight((input_shape[-1],) * 2, self.initializer(), name="kernel")
        self.dense.build(input_shape)
        self.norm.build(input_shape)

    def transform(self, inputs: Any) -> Any:
        """The sublayers inherit `training`, as they do in most users' blocks."""
        self.calls += 1
        return self.dropout(self.norm(tf.tanh(inputs @ self.kernel + self.dense(inputs))))

    def call(self, inputs: Any) -> Any:
        return self.transform(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


class MaskedBlock(Block):
    """Its gradient depends on the Keras mask, which it passes on."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.supports_masking = True

    def call(self, inputs: Any, mask: Any = None) -> Any:
        outputs = self.transform(inputs)
        return outputs if mask is None else outputs * (1 + tf.cast(mask, outputs.dtype)[..., None])


class LossBlock(Block):
    """Adds a loss of its own, and one from a sublayer's activity regularizer."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.dense.activity_regularizer = keras.regularizers.L2(0.3)

    def call(self, inputs: Any) -> Any:
        outputs = self.transform(inputs)
        self.add_loss(tf.reduce_mean(outputs**2))
        return outputs


class SoftmaxBlock(Block):
    """Scores its inputs and returns probabilities, too sure for a loss that lacks the logits."""

    def call(self, inputs: Any) -> Any:
        self.add_loss(cross_entropy(inputs))
        return confident_softmax(self.transform(inputs))


class BareSoftmaxBlock(Block):
    """The same with TensorFlow's own ops, behind which Keras finds the logits only in a graph."""

    def call(self, inputs: Any) -> Any:
        self.add_loss(tf.reduce_mean(keras.losses.binary_crossentropy(inputs * 0, inputs)))
        return tf.nn.softmax(_CONFIDENCE * self.transform(inputs))


def confident_sigmoid(x: Any) -> Any:
    return tf.sigmoid(2 * _CONFIDENCE * x)


def confident_softmax(x: Any) -> Any:
    return keras.activations.softmax(_CONFIDENCE * x)


def cross_entropy(probabilities: Any) -> Any:
    """Keras clips the probabilities at 1e-7, unless they carry their logits."""
    labels = tf.ones_like(probabilities) / probabilities.shape[-1]
    losses = keras.losses.categorical_crossentropy(labels, probabilities)
    return tf.reduce_mean(losses) / _CONFIDENCE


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


class PythonStateBlock(Block):
    """Reads an attribute that changes before the backward pass, and stores a tensor on itself."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.gain = 1.0

    def call(self, inputs: Any) -> Any:
        self.kept = self.transform(inputs * self.gain)
        return tf.sin(self.kept)


class LazyBlock(Block):
    """Assigns to a weight as it builds, and leaves its sublayers to build when they are called."""

    def build(self, input_shape: Any) -> None:
        self.kernel = self.add_weight((input_shape[-1],) * 2, "zeros", name="kernel")
        self.kernel.assign(self.kernel + self.initializer()(self.kernel.shape))
        self.kernel.assign(self.kernel + 0.1)  # It must see the first assignment.


class PoolingBlock(Block):
    """Waits for the other replicas, as synchronized batch norm does."""

    def call(self, inputs: Any) -> Any:
        outputs, replicas = self.transform(inputs), tf.distribute.get_replica_context()
        if replicas is None:
            return outputs
        return tf.sin(outputs) + replicas.all_reduce("mean", tf.reduce_mean(outputs))


class EmbeddingBlock(Block):
    """Looks rows up in a table, whose gradient is therefore sparse."""

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.table = keras.layers.Embedding(9, input_shape[-1], self.initializer())
        self.table.build(None)

    def call(self, inputs: Any) -> Any:
        return self.transform(inputs + self.table(tf.range(inputs.shape[1]) // 2))


class UpdatingBlock(Block):
    """Assigns to a trainable weight, as spectral norm does, then reads it, also in `tf.cond`.

    One of its weights is frozen.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.dense.trainable = False

    def call(self, inputs: Any) -> Any:
        self.kernel.assign(self.kernel / tf.norm(self.kernel) * 2)
        is_given = tf.reduce_sum(inputs**2) >= 0
        corner = tf.cond(is_given, lambda: self.kernel[0, 0], lambda: tf.zeros(()))
        return self.transform(inputs) + corner


@dataclasses.dataclass
class _Record:
    tensor: Any


class ArgumentsBlock(Block):
    """Takes nested, integer, `None` and Python arguments, and returns nested outputs."""

    def call(self, inputs: Any, extras: Any = None, absent: Any = 0, power: int = 1) -> Any:
        if extras is None:
            return self.transform(inputs)
        scale, again = extras["pair"]
        outputs = self.transform(inputs * scale) ** power + again * extras["array"]
        return {
            "picked": tf.gather(outputs, extras["order"], axis=1),
            "ragged": tf.RaggedTensor.from_row_lengths(tf.sin(outputs), [1, 0, 2]),
            # Not `tf.sqrt`, whose gradient is 0 wherever the incoming one is.
            "unused, with an infinite slope": (outputs - outputs) ** 0.5,
            "passed through": scale,
            "weight": self.kernel,
            "complex": tf.complex(outputs, scale),
            "integer": tf.argmax(inputs, -1),
            "none": absent,
            "in a dataclass": _Record(tf.cos(outputs)),
        }


class WideBlock(keras.Layer):
    """Its activations are far larger than its inputs and its weights."""

    def __init__(self, seed: int, on_activation: Callable[[Any], None]) -> None:
        super().__init__(name=f"probe_{seed}")
        self.on_activation = on_activation
        self.dropout = keras.layers.Dropout(0.4, seed=seed)

    def build(self, input_shape: Any) -> None:
        depth = input_shape[-1]
        self.inner = self.add_weight((_WIDENING * depth,) * 2, name="inner")
        self.outer = self.add_weight((_WIDENING * depth, depth), name="outer")

    def call(self, inputs: Any) -> Any:
        # The first has no weight behind it, so only its inputs can tell its two runs apart.
        first = tf.tanh(tf.tile(inputs, [1, _WIDENING]))
        second = self.dropout(tf.tanh(first @ self.inner))
        self.on_activation(first)
        self.on_activation(second)
        return second @ self.outer

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
