"""The models that are measured. Within a suite, every variant computes the same thing."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

import layers_lib as ll

MIB = 2**20
TOKENS, WIDTH = 4096, 64  # Inputs of 1 MiB.
BUDGET_MIB = 200


@dataclasses.dataclass(frozen=True)
class Workload:
    """Variants of one computation; the first is the plain one.

    Attributes:
        variants: Functions of `inputs`, by name, that return one tensor.
        inputs: Their arguments.
        variables: All that they share. Gradients are taken for the trainable ones.
    """

    variants: dict[str, Callable[..., Any]]
    inputs: Sequence[Any]
    variables: Sequence[Any]

    def training_step(self, name: str) -> Callable[..., list[Any]]:
        """Returns a function of the inputs that gives the loss and the weights' gradients."""
        weights = [variable for variable in self.variables if variable.trainable]

        def step(*inputs: Any) -> list[Any]:
            with tf.GradientTape() as tape:
                outputs = tf.cast(self.variants[name](*inputs), tf.float32)
                loss = tf.reduce_mean(outputs * outputs)
            return [loss, *tape.gradient(loss, weights)]

        return step

    def step(self, name: str, *, jit_compile: bool) -> Callable[[], list[Any]]:
        """Returns the training step, traced, on its inputs."""
        traced = tf.function(self.training_step(name), jit_compile=jit_compile, autograph=False)
        return lambda: traced(*self.inputs)


class Branch(keras.Layer):
    """Layer norm, a GELU layer four times as wide, dropout and a projection."""

    def __init__(self, width: int, *, residual: bool, rate: float) -> None:
        super().__init__()
        self.residual = residual
        self.norm, self.dropout = layers.LayerNormalization(), layers.Dropout(rate)
        self.up, self.down = layers.Dense(4 * width, "gelu"), layers.Dense(width)

    def call(self, x: Any, training: bool | None = None) -> Any:
        y = self.down(self.dropout(self.up(self.norm(x)), training=training))
        return x + y if self.residual else y


def _built(count: int, width: int, *, residual: bool, rate: float) -> list[Any]:
    blocks = [Branch(width, residual=residual, rate=rate) for _ in range(count)]
    for block in blocks:
        block(tf.zeros((1, width)))
    return blocks


def _training(layer: Any) -> Callable[[Any], Any]:
    return lambda x: layer(x, training=True)


def _in_turn(blocks: Sequence[Any], wrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def run(x: Any) -> Any:
        for block in blocks:
            x = wrap(block)(x)
        return x

    return run


def _normal(*shape: int) -> Any:
    return tf.random.stateless_normal(shape, [0, 0])


def mlp(
    depth: int = 32, *, rate: float = 0.1, tokens: int = TOKENS, width: int = WIDTH
) -> Workload:
    """Residual MLP blocks."""
    blocks = _built(depth, width, residual=True, rate=rate)
    budgeted = ll.RecomputeStack(blocks, memory_budget=BUDGET_MIB * MIB)
    variants = {
        "Plain": _in_turn(blocks, _training),
        "keras.remat": _in_turn(blocks, lambda block: keras.remat(_training(block))),
        "recompute_grad": _in_turn(blocks, lambda block: ll.recompute_grad(_training(block))),
        "Recompute": _in_turn([ll.Recompute(block) for block in blocks], _training),
        "RecomputeStack": _training(ll.RecomputeStack(blocks)),
        f"RecomputeStack, {BUDGET_MIB} MiB budget": _training(budgeted),
    }
    return Workload(variants, [_normal(tokens, width)], budgeted.variables)


def reversible(depth: int, *, tokens: int = TOKENS, rate: float = 0.1) -> Workload:
    """Pairs of MLP branches, each on half of the channels."""
    branches = _built(2 * depth, WIDTH // 2, residual=False, rate=rate)
    pairs = list(zip(branches[::2], branches[1::2], strict=True))
    stack = ll.ReversibleStack(pairs)

    def plain(x: Any) -> Any:
        x1, x2 = tf.split(tf.cast(x, stack.compute_dtype), 2, axis=-1)
        for f, g in pairs:
            x1 += f(x2, training=True)
            x2 += g(x1, training=True)
        return tf.concat([x1, x2], axis=-1)

    variants = {"Plain": plain, "ReversibleStack": _training(stack)}
    return Workload(variants, [_normal(tokens, WIDTH)], stack.variables)


def cross_entropy() -> Workload:
    """8,192 tokens over 32,768 words, at depth 256."""
    hidden = keras.Variable(_normal(8192, 256))
    table = keras.Variable(_normal(32768, 256) / 16)

    def stock(labels: Any) -> Any:
        logits = tf.matmul(hidden, table, transpose_b=True)
        return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    def chunked(labels: Any) -> Any:
        return ll.chunked_cross_entropy(labels, hidden, table)

    labels = tf.random.stateless_uniform([8192], [0, 0], 0, 32768, tf.int32)
    return Workload({"Keras": stock, "chunked_cross_entropy": chunked}, [labels], [hidden, table])


def _whole_model(model: keras.Model, inputs: Any) -> Workload:
    variants = {"Plain": _training(model), "recompute_model": _training(ll.recompute_model(model))}
    return Workload(variants, [inputs], model.variables)


def resnet() -> Workload:
    """Keras's ResNet50 on 16 images of 224 x 224."""
    model = keras.applications.ResNet50(weights=None, classifier_activation=None)
    return _whole_model(model, _normal(16, 224, 224, 3))


def transformer() -> Workload:
    """12 causal blocks of width 128 with dropout, on 8 sequences of 256 tokens."""
    tokens = keras.Input((256,), dtype="int32")
    x = layers.Embedding(1000, 128)(tokens)
    for _ in range(12):
        h = layers.LayerNormalization()(x)
        h = layers.MultiHeadAttention(4, 32, dropout=0.1)(h, h, use_causal_mask=True)
        x = x + layers.Dropout(0.1)(h)
        h = layers.Dense(512, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dropout(0.1)(layers.Dense(128)(h))
    model = keras.Model(tokens, layers.Dense(1000)(layers.LayerNormalization()(x)))
    return _whole_model(model, tf.random.stateless_uniform([8, 256], [0, 0], 0, 1000, tf.int32))
