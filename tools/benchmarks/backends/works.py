"""The computations that are measured. In each, the first variant is the one to compare with."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import layers_lib as ll
from benchmarks.backends.steps import BACKEND, IS_JAX, own_checkpoint
from benchmarks.peers import Branch, coupled, in_turn, usual_logistic_loss


@dataclasses.dataclass(frozen=True)
class Work:
    """Functions of `inputs`, by name. With `mean`, the gradient is that of their mean."""

    variants: dict[str, Callable[..., Any]]
    inputs: Sequence[Any]
    variables: Sequence[Any] = ()
    mean: bool = False
    shape: Any = None


def _normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _norms(shape: Sequence[int], stock: Any, ours: Any, native: Callable[..., Any]) -> Work:
    for layer in (stock, ours):
        layer.build(shape)
    name = "Flax" if IS_JAX else "torch.nn"
    variants = {name: lambda x: native(x, *(w.value for w in ours.weights)), "Keras": stock}
    variants = {"Keras": stock} if BACKEND == "tensorflow" else variants
    return Work(variants | {"ours": ours}, [_normal(*shape)], [*stock.weights, *ours.weights])


def _flax(kind: str, **options: Any) -> Callable[..., Any]:
    from flax import linen

    module = getattr(linen, kind)(**options)
    names = "scale", "bias"
    return lambda x, *weights: module.apply({"params": dict(zip(names, weights, strict=False))}, x)


def layer_norm() -> Work:
    """8,192 rows of 512."""

    def in_torch(x: Any, gamma: Any, beta: Any) -> Any:
        from torch.nn import functional

        return functional.layer_norm(x, [512], gamma, beta)

    native = _flax("LayerNorm") if IS_JAX else in_torch
    return _norms((8192, 512), layers.LayerNormalization(), ll.LayerNorm(), native)


def rms_norm() -> Work:
    """8,192 rows of 512."""

    def in_torch(x: Any, gamma: Any) -> Any:
        from torch.nn import functional

        return functional.rms_norm(x, [512], gamma)

    native = _flax("RMSNorm") if IS_JAX else in_torch
    return _norms((8192, 512), layers.RMSNormalization(), ll.RMSNorm(), native)


def group_norm() -> Work:
    """32 images of 32 x 32 x 128, channels last, in 8 groups."""

    def in_torch(x: Any, gamma: Any, beta: Any) -> Any:
        from torch.nn import functional

        return functional.group_norm(x.movedim(-1, 1), 8, gamma, beta).movedim(1, -1)

    native = _flax("GroupNorm", num_groups=8) if IS_JAX else in_torch
    return _norms((32, 32, 32, 128), layers.GroupNormalization(8), ll.GroupNorm(8), native)


def logistic_loss() -> Work:
    """32 images of 32 x 32 x 3, under 10 components."""

    def usual(parameters: Any, levels: Any) -> Any:
        return usual_logistic_loss(levels, parameters, "pixelcnn++")

    def ours(parameters: Any, levels: Any) -> Any:
        return ll.discretized_mix_logistic_loss(levels, parameters, layout="pixelcnn++")

    levels = np.random.default_rng(0).integers(256, size=(32, 32, 32, 3), dtype=np.int32)
    return Work(
        {"usual formula": usual, "ours": ours},
        [_normal(32, 32, 32, 100), levels],
        shape=levels.shape[:-1],
    )


def blocks() -> Work:
    """32 residual blocks on 4,096 rows of 64. They have no noise, so that every peer is right."""
    made = [Branch(64, residual=True) for _ in range(32)]
    stack = ll.RecomputeStack(made)
    stack.build((None, 64))
    variants: dict[str, Callable[..., Any]] = {
        "plain": in_turn(made),
        "own checkpoint": in_turn(map(own_checkpoint, made)),
        "Recompute": in_turn(map(ll.Recompute, made)),
        "RecomputeStack": stack,
    }
    return Work(variants, [_normal(4096, 64)], stack.variables, mean=True)


def reversible() -> Work:
    """32 pairs of branches, each on half of 4,096 rows of 64."""
    pairs = [[Branch(32, residual=False) for _ in "fg"] for _ in range(32)]
    stack = ll.ReversibleStack(pairs)
    stack.build((None, 64))
    plain = functools.partial(coupled, pairs)
    variants: dict[str, Callable[..., Any]] = {"plain": plain, "ReversibleStack": stack}
    return Work(variants, [_normal(4096, 64)], stack.variables, mean=True)


def chunked_loss() -> Work:
    """8,192 tokens over 32,768 words, at depth 256. The head gives its mean to `add_loss`."""
    head = ll.CrossEntropyHead(32768)
    head.build((None, 256))
    table = head.own_table
    table.assign(_normal(32768, 256) / 16)

    def stock(hidden: Any, labels: Any) -> Any:
        logits = ops.tensordot(hidden, table, [[1], [1]])
        return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    def ours(hidden: Any, labels: Any) -> Any:
        return ll.chunked_cross_entropy(labels, hidden, table)

    def in_the_head(hidden: Any, labels: Any) -> Any:
        head(hidden, labels=labels, training=True)
        return head.losses[0]

    labels = np.random.default_rng(0).integers(32768, size=8192, dtype=np.int32)
    variants: dict[str, Callable[..., Any]] = {"Keras": stock, "ours": ours, "head": in_the_head}
    return Work(variants, [_normal(8192, 256), labels], [table], mean=True)


def attention(length: int = 4096, window: int | None = None) -> Work:
    """Causal, with 8 heads of 64. The first input holds the queries, the keys and the values."""

    def stock(x: Any) -> Any:
        return ops.dot_product_attention(*ops.unstack(x), is_causal=True)

    def fused(x: Any) -> Any:
        from torch.nn.functional import scaled_dot_product_attention

        return scaled_dot_product_attention(*x.transpose(2, 3), is_causal=True).transpose(1, 2)

    def ours(x: Any) -> Any:
        return ll.dot_product_attention(*ops.unstack(x), causal=True, window=window)

    peers = {"fused kernel": fused} if BACKEND == "torch" else {"Keras": stock}
    variants = peers if length <= 4096 and window is None else {}
    return Work(variants | {"ours": ours}, [_normal(3, 1, length, 8, 64)], shape=(1, length, 8, 64))


def experts() -> Work:
    """4,096 positions of 256, through the top 2 of 16 gated experts of 512."""
    layer = ll.MixtureOfExperts(16, 512)
    layer.build((None, 256))

    def all_of_them(x: Any) -> Any:
        logits = x @ ops.convert_to_tensor(layer.router)
        shares = ops.softmax(ops.where(logits >= ops.top_k(logits, 2)[0][:, 1:], logits, -1e9))
        y, kernels = 0.0, (ops.unstack(ops.convert_to_tensor(w)) for w in layer.weights[1:])
        for share, hidden, output in zip(ops.unstack(shares, axis=1), *kernels, strict=True):
            value, gate = ops.split(x @ hidden, 2, -1)
            y = y + share[:, None] * ((value * ops.silu(gate)) @ output)
        return y

    return Work({"all of them": all_of_them, "ours": layer}, [_normal(4096, 256)], layer.weights)


WORKS: dict[str, Callable[[], Work]] = {
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "group_norm": group_norm,
    "blocks": blocks,
    "reversible": reversible,
    "experts": experts,
    "logistic_loss": logistic_loss,
    "chunked_loss": chunked_loss,
    "attention": attention,
    "long_attention": functools.partial(attention, 40_960),
    "window": functools.partial(attention, 4096, 512),
    "long_window": functools.partial(attention, 40_960, 512),
}
NOT_TIMED = {"long_attention"}  # Its time is quadratic: a minute a step.
