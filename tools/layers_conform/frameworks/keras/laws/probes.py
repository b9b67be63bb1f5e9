"""Blocks for higher-order specs to wrap. Each has something that wrappers get wrong."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from layers_conform.trial import Trial

CONFIDENCE = 8.0
_WIDENING = 32


def around_probes(trial: Trial, new_block: Callable[[], Any], *, wrapped: bool) -> Any:
    """Returns the target, or else the spec's plain composition, around new blocks."""
    spec = trial.spec
    assert spec.declared.probes is not None
    arguments = spec.declared.probes(new_block)
    if wrapped:
        return trial.target(**arguments)
    plain = spec.definition(**arguments)
    if spec.kind == "function":
        return plain
    return lambda inputs, **kwargs: plain.compose(inputs, keras.ops, **kwargs)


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
        return self.dropout(
            self.norm(ops.tanh(ops.matmul(inputs, self.kernel) + self.dense(inputs)))
        )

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
        return outputs if mask is None else outputs * (1 + ops.cast(mask, outputs.dtype)[..., None])


class LossBlock(Block):
    """Adds a loss of its own, and one from a sublayer's activity regularizer."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.dense.activity_regularizer = keras.regularizers.L2(0.3)

    def call(self, inputs: Any) -> Any:
        outputs = self.transform(inputs)
        self.add_loss(ops.mean(outputs**2))
        return outputs


class SoftmaxBlock(Block):
    """Scores its inputs and returns probabilities, too sure for a loss that lacks the logits."""

    def call(self, inputs: Any) -> Any:
        self.add_loss(cross_entropy(inputs))
        return confident_softmax(self.transform(inputs))


def confident_softmax(x: Any) -> Any:
    return keras.activations.softmax(CONFIDENCE * x)


def cross_entropy(probabilities: Any) -> Any:
    """Keras clips the probabilities at 1e-7, unless they carry their logits."""
    labels = ops.ones_like(probabilities) / probabilities.shape[-1]
    losses = keras.losses.categorical_crossentropy(labels, probabilities)
    return ops.mean(losses) / CONFIDENCE


class PythonStateBlock(Block):
    """Reads an attribute that changes before the backward pass, and stores a tensor on itself."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.gain = 1.0

    def call(self, inputs: Any) -> Any:
        self.kept = self.transform(inputs * self.gain)
        return ops.sin(self.kept)


class LazyBlock(Block):
    """Assigns to a weight as it builds, and leaves its sublayers to build when they are called."""

    def build(self, input_shape: Any) -> None:
        self.kernel = self.add_weight((input_shape[-1],) * 2, "zeros", name="kernel")
        self.kernel.assign(self.kernel + self.initializer()(self.kernel.shape))
        self.kernel.assign(self.kernel + 0.1)  # It must see the first assignment.


class EmbeddingBlock(Block):
    """Looks rows up in a table, whose gradient is therefore sparse."""

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.table = keras.layers.Embedding(9, input_shape[-1], self.initializer())
        self.table.build(None)

    def call(self, inputs: Any) -> Any:
        return self.transform(inputs + self.table(ops.arange(inputs.shape[1]) // 2))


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
        first = ops.tanh(ops.tile(inputs, [1, _WIDENING]))
        second = self.dropout(ops.tanh(ops.matmul(first, self.inner)))
        self.on_activation(first)
        self.on_activation(second)
        return ops.matmul(second, self.outer)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


class ClosureBlock(Block):
    """Uses `computed`, a tensor from earlier in the same step, which is not among its arguments."""

    computed: Any = 1.0

    def call(self, inputs: Any) -> Any:
        return self.transform(inputs) * self.computed


class UpdatingBlock(Block):
    """Assigns to a trainable weight, as spectral norm does, then reads it, also in a branch.

    One of its weights is frozen.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.dense.trainable = False

    def call(self, inputs: Any) -> Any:
        self.kernel.assign(self.kernel / ops.sqrt(ops.sum(ops.square(self.kernel))) * 2)
        is_given = ops.sum(inputs**2) >= 0
        corner = ops.cond(is_given, lambda: self.kernel[0, 0], lambda: ops.zeros(()))
        return self.transform(inputs) + corner


@dataclasses.dataclass
class _Holder:
    tensor: Any


class ArgumentsBlock(Block):
    """Takes nested, integer, `None` and Python arguments, and returns nested outputs."""

    def call(self, inputs: Any, extras: Any = None, absent: Any = 0, power: int = 1) -> Any:
        if extras is None:
            return self.transform(inputs)
        scale, again = extras["pair"]
        outputs = self.transform(inputs * scale) ** power + again * extras["array"]
        return self.more_outputs(outputs, scale) | {
            "picked": ops.take(outputs, extras["order"], axis=1),
            # Not `sqrt`, whose gradient in TensorFlow is 0 wherever the incoming one is.
            "unused, with an infinite slope": (outputs - outputs) ** 0.5,
            "passed through": scale,
            "weight": self.kernel,
            "integer": ops.argmax(inputs, -1),
            "none": absent,
            "in a dataclass": _Holder(ops.cos(outputs)),
        }

    def more_outputs(self, outputs: Any, scale: Any) -> dict[str, Any]:
        """Those of kinds that only one backend has."""
        return {}
