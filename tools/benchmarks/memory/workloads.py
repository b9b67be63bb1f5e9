"""The models that are measured. Within a suite, every variant computes the same thing."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

import layers_lib as ll
from benchmarks.peers import Branch, coupled, in_turn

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


def _built(count: int, width: int, *, residual: bool, rate: float) -> list[Any]:
    return [Branch(width, residual=residual, rate=rate) for _ in range(count)]


def _training(layer: Any) -> Callable[[Any], Any]:
    return lambda x: layer(x, training=True)


def _in_turn(blocks: Sequence[Any], wrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: in_turn(map(wrap, blocks))(x)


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
        return coupled(pairs, tf.cast(x, stack.compute_dtype), training=True)

    variants = {"Plain": plain, "ReversibleStack": _training(stack)}
    return Workload(variants, [_normal(tokens, WIDTH)], stack.variables)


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
