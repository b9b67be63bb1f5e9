"""What is measured: a case at any scale, and the name of PyTorch's way to compute it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import layers_lib as ll
from benchmarks import convolution, group_norm, layer_norm, logistic_loss, timing


@dataclasses.dataclass(frozen=True)
class Work:
    """`case(scale)` has `scale` times the usual batch. `pytorch` is a key of its `FORMULAS`."""

    case: Callable[[int], timing.Case]
    pytorch: str


def _grouped_conv(scale: int) -> timing.Case:
    stock = keras.layers.Conv2D(64, 3, padding="same", groups=4)
    return convolution.case("", (16 * scale, 32, 32, 64), ll.Conv(64, 3, groups=4), [stock])


def _cross_entropy(scale: int) -> timing.Case:
    def stock(labels: Any, hidden: Any, table: Any) -> Any:
        logits = tf.matmul(hidden, table, transpose_b=True)
        return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    rng, tokens, words = np.random.default_rng(0), 1024 * scale, 8192
    hidden, table = (rng.standard_normal((rows, 256), np.float32) for rows in (tokens, words))
    inputs = [rng.integers(words, size=tokens), hidden, table / 16]
    return timing.Case("", ll.chunked_cross_entropy, stock, inputs)


WORKS = {
    "LayerNorm, 32x256x768": Work(lambda n: layer_norm.case((32 * n, 256, 768)), "layer_norm"),
    "LayerNorm, 64x32x32x64": Work(lambda n: layer_norm.case((64 * n, 32, 32, 64)), "layer_norm"),
    "GroupNorm, 64x32x32x64": Work(lambda n: group_norm.case((64 * n, 32, 32, 64), 8), "groups"),
    "InstanceNorm, 8x128x128x32": Work(
        lambda n: group_norm.case((8 * n, 128, 128, 32), -1), "instances"
    ),
    "Logistic loss, 32x32x32x3": Work(
        lambda n: logistic_loss.case((32 * n, 32, 32, 3), "pixelcnn++"), "logistic"
    ),
    "Conv in 4 groups, 16x32x32x64": Work(_grouped_conv, "grouped_conv"),
    "Chunked loss, 1024x8192": Work(_cross_entropy, "cross_entropy"),
}
