"""What the references and the cases of the convolutions have in common."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Layer, Shape, Weight, choice
from layers_specs.normalization.layer_normalization import LayerNorm

Sizes = int | Sequence[int]
Padding = str | Sequence[str]

_ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "tanh": np.tanh,
    "sigmoid": lambda x: sigmoid(x),
}
PADDINGS = choice("same", "valid", "causal", "CAUSAL")


def _if_separable(*values: Any) -> Callable[[bool], Any]:
    return lambda separable: choice(None, *values) if separable else None


KERNEL_AND_BIAS_KEYWORDS = {
    "kernel_initializer": choice("glorot_uniform", "ones"),
    "bias_initializer": choice("zeros", "ones"),
    "kernel_regularizer": choice(None, "l2"),
    "bias_regularizer": choice(None, "l1"),
    "kernel_constraint": choice(None, "non_neg"),
    "bias_constraint": choice(None, "non_neg"),
}
WEIGHT_KEYWORDS = {
    **KERNEL_AND_BIAS_KEYWORDS,
    "depthwise_initializer": _if_separable("ones", "zeros"),
    "pointwise_initializer": _if_separable("zeros", "ones"),
    "depthwise_regularizer": _if_separable("l1"),
    "pointwise_regularizer": _if_separable("l1"),
    "depthwise_constraint": _if_separable("unit_norm"),
    "pointwise_constraint": _if_separable("unit_norm"),
}


def kernel_and_bias(layer: Any, shape: Shape) -> list[Weight]:
    """The weights of a layer that has `use_bias` and the six keywords above."""
    shapes = {"kernel": shape} | ({"bias": shape[-1:]} if layer.use_bias else {})
    return [
        Weight(
            name,
            shape,
            getattr(layer, f"{name}_initializer"),
            regularizer=getattr(layer, f"{name}_regularizer"),
            constraint=getattr(layer, f"{name}_constraint"),
        )
        for name, shape in shapes.items()
    ]


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


# An activation may also be a layer. This one has no weights and looks at one position.
ACTIVATION_LAYER = LayerNorm(epsilon=0.5, center=False, scale=False)


def activate(x: Array, activation: Any) -> Array:
    if isinstance(activation, Layer):
        return np.asarray(activation(x))
    return _ACTIVATIONS[activation and activation.lower()](x)


class Decoder(Layer):
    """Decodes by keeping every input and running the full pass again, so that examples run."""

    def initial_state(
        self, batch_size: int, *, step_shape: Shape | None = None, max_length: int | None = None
    ) -> list[Array]:
        return []

    def step(self, x: Array, state: list[Array]) -> tuple[Array, list[Array]]:
        done = self(np.concatenate(state, axis=1)).shape[1] if state else 0
        return self(np.concatenate([*state, x], axis=1))[:, done:], [*state, x]


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    """Returns a whole number or a lower-case name for each axis."""
    values = value if np.ndim(value) else (value,) * rank
    return tuple(v.lower() if isinstance(v, str) else int(v) for v in values)


def per_convolution(value: Any, depth: int) -> Sequence[Sizes]:
    return value if isinstance(value, list | tuple) else [value] * depth


def one_or_per_axis(entry: st.SearchStrategy[Any], rank: int) -> st.SearchStrategy[Any]:
    return entry | st.tuples(*[entry] * rank)


def positions_read(length: int, size: int, stride: int, padding: str, dilation: int) -> Array:
    """Returns `[outputs, taps]`: the position that each tap reads, which may be off either end."""
    span = (size - 1) * dilation + 1
    count = math.ceil((length - span + 1 if padding == "valid" else length) / stride)
    overhang = max((count - 1) * stride + span - length, 0)
    first = {"valid": 0, "same": -(overhang // 2), "causal": 1 - span}[padding]
    return first + stride * np.arange(count)[:, None] + dilation * np.arange(size)


def room_for(
    rank: int,
    kernel_sizes: Sequence[Sizes],
    strides: Sizes,
    padding: Padding,
    rates: Sequence[Sizes],
) -> st.SearchStrategy[Shape]:
    """Draws spatial sizes that leave an output after all the convolutions."""
    lengths = []
    for axis in range(rank):
        first, *rest = (
            (per_axis(size, rank)[axis] - 1) * per_axis(rate, rank)[axis]
            for size, rate in zip(kernel_sizes, rates, strict=True)
        )
        lost = first + sum(rest) * per_axis(strides, rank)[axis]
        least = 1 + lost if per_axis(padding, rank)[axis] == "valid" else 1
        lengths.append(st.integers(least, least + 9 - 2 * rank))
    return st.tuples(*lengths)


def keeps_alignment(rank: int, strides: Sizes, padding: Padding) -> bool:
    """Whether the outputs stay where they are when the inputs grow."""
    axes = zip(per_axis(strides, rank), per_axis(padding, rank), strict=True)
    return all(stride == 1 or mode != "same" for stride, mode in axes)


def steps_causally(rank: int, kernel_size: Sizes, padding: Padding) -> bool:
    """Whether output `t` on the first axis depends on inputs up to `t * stride` alone."""
    return bool(per_axis(padding, rank)[0] == "causal" or per_axis(kernel_size, rank)[0] == 1)


def decoding_refusals(*arguments: Any, **options: Any) -> dict[str, list[Callable[..., Any]]]:
    """The triggers that decoders share. The arguments are those of a layer with 2 taps."""

    def make(target: Any, built_for: Any = None, **keywords: Any) -> Any:
        layer = target(*arguments, **options, **keywords)
        if built_for:
            layer.build(built_for)
        return layer

    def causal(target: Any, built_for: Any = None, **keywords: Any) -> Any:
        return make(target, built_for, padding="causal", **keywords)

    def start(layer: Any) -> Any:
        return layer.initial_state(1, step_shape=[1])

    def stepping(
        x: Shape, state: Callable[[Any], Any] = start, **keywords: Any
    ) -> Callable[..., Any]:
        return lambda target: (layer := causal(target, **keywords)).step(np.ones(x), state(layer))

    return {
        "`padding` on axis 1": [
            lambda target: start(make(target)),
            lambda target: make(target, padding=("valid", "causal")).initial_state(
                1, step_shape=[4, 1]
            ),
            lambda target: make(target, (1, 4, 1)).step(np.ones((1, 1, 1)), start(causal(target))),
        ],
        "`batch_size` or `step_shape`": [
            lambda target: causal(target).initial_state(1),
            lambda target: causal(target).initial_state(-1, step_shape=[1]),
            lambda target: causal(target).initial_state(1, step_shape=1),
            lambda target: causal(target).initial_state(1, step_shape=[0]),
            lambda target: causal(target, (1, 4, None, 1)).initial_state(1),
            lambda target: causal(target, (1, 4, 1)).initial_state(1, step_shape=[2]),
            lambda target: causal(target, (1, 4, 1)).initial_state(1, step_shape=[1, 1]),
        ],
        "`x` or `state`": [
            stepping((1, 1, 1), lambda layer: np.zeros((1, 1, 1))),
            stepping((1, 1)),
            stepping((1, 1, 2)),
            stepping((1, 0, 1)),
            stepping((2, 1, 1)),
            stepping((1, 3, 1), strides=2),
            stepping((1, 1, 1), lambda layer: None),
            stepping((1, 1, 1), lambda layer: [start(layer)] * 2),
            stepping((1, 1, 4, 1), lambda layer: layer.initial_state(1, step_shape=[5, 1])),
        ],
    }
