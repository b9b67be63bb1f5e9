"""The spec of the convolution block."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Kit, Layer, Result, Shape, Weight, Weights, choice, spec
from layers_specs._layout import DATA_FORMATS
from layers_specs.convolution import _near_misses as near
from layers_specs.convolution._shared import (
    ACTIVATION_LAYER,
    PADDINGS,
    WEIGHT_KEYWORDS,
    Decoder,
    Padding,
    Sizes,
    activate,
    decoding_refusals,
    keeps_alignment,
    one_or_per_axis,
    per_axis,
    per_convolution,
    room_for,
)
from layers_specs.convolution.conv import Conv
from layers_specs.normalization.group_normalization import GroupNorm, InstanceNorm
from layers_specs.normalization.layer_normalization import LayerNorm
from layers_specs.normalization.rms_normalization import RMSNorm


class _BatchNorm(Layer):
    """Keras's batch normalization, with its default arguments."""

    def weights(self, input_shape: Shape) -> list[Weight]:
        shape = input_shape[-1:]
        return [
            Weight("gamma", shape, "ones"),
            Weight("beta", shape, "zeros"),
            Weight("moving_mean", shape, "zeros", trainable=False),
            Weight("moving_variance", shape, "ones", trainable=False, positive=True),
        ]

    def call(self, inputs: Array, weights: Weights, mask: Array | None, training: bool) -> Result:
        mean, variance, state = weights["moving_mean"], weights["moving_variance"], {}
        if training:
            real = inputs.reshape(-1, inputs.shape[-1]) if mask is None else inputs[mask]
            # Keras adds 1e-7 to a masked count, in case nothing is real.
            count = len(real) if mask is None else len(real) + 1e-7
            mean = real.sum(0) / count
            variance = ((real - mean) ** 2).sum(0) / count
            state = {
                "moving_mean": 0.99 * weights["moving_mean"] + 0.01 * mean,
                "moving_variance": 0.99 * weights["moving_variance"] + 0.01 * variance,
            }
        normalized = (inputs - mean) / np.sqrt(variance + 1e-3)
        return Result(normalized * weights["gamma"] + weights["beta"], state=state)


_NORMS = {
    "layer": LayerNorm,
    "rms": RMSNorm,
    "group": GroupNorm,
    "instance": InstanceNorm,
    "batch": _BatchNorm,
}


def _norms(rank: int, padding: Padding) -> st.SearchStrategy[Any]:
    """Includes those that pool over space, and leave padding out, where that is allowed."""
    pooling = LayerNorm(axis=(1, -1), epsilon=0.5, center=False, scale=False)
    allowed: list[Any] = [] if per_axis(padding, rank)[0] == "causal" else [pooling]
    if "causal" not in per_axis(padding, rank):
        allowed += ["group", "instance"]
    return choice(
        "layer", None, "batch", "Layer", "rms", LayerNorm(epsilon=0.5, center=False), *allowed
    )


def _for_each(entry: st.SearchStrategy[Any], rank: int, depth: int) -> st.SearchStrategy[Any]:
    return st.tuples(*[one_or_per_axis(entry, rank)] * depth)


# Each takes the kit, and makes a layer to serve as `norm`.
_MakeNorm = Callable[[Kit], Any]


def _called(norm: _MakeNorm) -> Callable[..., Any]:
    def trigger(ConvBlock: Any, kit: Kit) -> None:
        ConvBlock(2, kernel_sizes=[2], padding="causal", norm=norm(kit))(np.ones((1, 4, 2)))

    return trigger


def _called_with_a_mask(norm: _MakeNorm) -> Callable[..., Any]:
    def trigger(ConvBlock: Any, kit: Kit) -> None:
        block = ConvBlock(2, kernel_sizes=[3], norm=norm(kit))
        block(np.ones((1, 5, 2)), mask=np.ones((1, 5), bool))

    return trigger


def _decoded(norm: _MakeNorm, taps: int, **keywords: Any) -> Callable[..., Any]:
    def trigger(ConvBlock: Any, kit: Kit) -> None:
        block = ConvBlock(2, kernel_sizes=[taps], norm=norm(kit), **keywords)
        block.initial_state(1, step_shape=[2])

    return trigger


def _formula(function: Callable[[Any, Any], Any]) -> _MakeNorm:
    return lambda kit: kit.layers.Lambda(lambda x: function(kit.ops, x))


def _norm_in_both_layouts(last: _MakeNorm, first: _MakeNorm, *, masked: bool = True) -> Any:
    return near.alike_in_both_layouts(
        lambda kit: {"norm": last(kit), "kernel_sizes": [2, 2]},
        lambda kit: {"norm": first(kit), "kernel_sizes": [2, 2]},
        masked=masked,
    )


def _alike_in_both_layouts(axes_last: Any, axes_first: Any) -> Any:
    def trigger(ConvBlock: Any, LayerNorm: Any, kit: Kit) -> None:
        last, first = (LayerNorm(axes, 0.5, False, False) for axes in (axes_last, axes_first))
        _norm_in_both_layouts(lambda kit: last, lambda kit: first)(ConvBlock, kit)

    return trigger


def _frozen_from_the_start(ConvBlock: Any) -> None:
    block = ConvBlock(2, kernel_sizes=[1], trainable=False)
    block(np.ones((1, 2, 2)))
    assert not any(weight.trainable for weight in block.weights)


# Other steps change these by rounding alone, or not at all.
_STEPWISE_NORMS: list[_MakeNorm] = [
    _formula(lambda ops, x: ops.sqrt(-ops.exp(x))),
    _formula(lambda ops, x: 1e-5 * ops.tanh(ops.sum(x, 1, keepdims=True)) + 0 * x),
    lambda kit: kit.layers.Dropout(0.5),
    lambda kit: kit.layers.BatchNormalization(),
]
_FAINT_LEAK = _formula(lambda ops, x: x + 0.01 * ops.mean(x, 1, keepdims=True))


@spec(
    cases={
        "rank": choice(1, 2, 3),
        "depth": lambda rank: st.integers(1, 3 if rank == 1 else 2),
        "filters": lambda norm: 16 if norm == "group" else choice(3, 4),
        "kernel_sizes": lambda rank, depth: _for_each(
            st.integers(1, 3 if rank < 3 else 2), rank, depth
        ),
        "strides": lambda rank: one_or_per_axis(choice(1, 2), rank),
        "padding": lambda rank: one_or_per_axis(PADDINGS, rank),
        "dilation_rates": lambda rank, depth: choice(1, 2) | _for_each(choice(1, 2), rank, depth),
        "space": lambda rank, depth, kernel_sizes, strides, padding, dilation_rates: room_for(
            rank, kernel_sizes, strides, padding, per_convolution(dilation_rates, depth)
        ),
        "separable": choice(False, True),
        "norm": _norms,
        "activation": choice("relu", "tanh", None, ACTIVATION_LAYER),
        "activate_first": choice(True, False),
        **WEIGHT_KEYWORDS,
        "data_format": DATA_FORMATS,
    },
    raises={
        "`data_format` is unknown": {"data_format": "NCHW"},
        "counts its axis from the end": lambda ConvBlock, LayerNorm: ConvBlock(
            2, kernel_sizes=[1], data_format="channels_first", norm=LayerNorm()
        ),
        "`kernel_sizes` is not a list": [
            lambda ConvBlock: ConvBlock(1, kernel_sizes=3),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[]),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[3, 0]),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[(3, 3), (3,)]),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[3], dilation_rates=0),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[3, 3], dilation_rates=[1, 2, 4]),
        ],
        "`norm` is not": [
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[3], norm="lair"),
            lambda ConvBlock: ConvBlock(12, kernel_sizes=[3], norm="group"),
        ],
        "pools an example over a causal axis": [
            lambda ConvBlock: ConvBlock(8, kernel_sizes=[3], padding="causal", norm="group"),
            lambda ConvBlock: ConvBlock(
                2, kernel_sizes=[3], padding=("same", "causal"), norm="Instance"
            ),
            lambda ConvBlock, GroupNorm: ConvBlock(
                2, kernel_sizes=[3], padding="causal", norm=GroupNorm(1)
            ),
            lambda ConvBlock, kit: ConvBlock(
                2, kernel_sizes=[3], padding="causal", norm=kit.layers.Reshape((5, 2))
            )(np.ones((1, 5, 2))),
            lambda ConvBlock, LayerNorm: ConvBlock(
                2, kernel_sizes=[3], padding="causal", norm=LayerNorm(axis=(1, 2))
            )(np.ones((1, 4, 2))),
            lambda ConvBlock, LayerNorm: ConvBlock(
                2, kernel_sizes=[3], padding=("same", "causal"), norm=LayerNorm(axis=2)
            )(np.ones((1, 4, 4, 2))),
            lambda ConvBlock, kit: ConvBlock(
                2, kernel_sizes=[3], padding="causal", norm=kit.layers.GroupNormalization(1)
            ),
            _called(_FAINT_LEAK),
            lambda ConvBlock, LayerNorm: ConvBlock(
                2, kernel_sizes=[3], padding=("causal", "same"), norm=LayerNorm(2), **near.FIRST
            )(np.ones((1, 3, 4, 5))),
            _called(lambda kit: kit.layers.LayerNormalization((1, 2), gamma_initializer="zeros")),
        ],
        "pools masked positions": [
            _called_with_a_mask(lambda kit: kit.layers.GroupNormalization(1)),
            _called_with_a_mask(lambda kit: kit.layers.Reshape((5, 2))),
            _called_with_a_mask(_FAINT_LEAK),
        ],
        "`separable` or `activate_first`": [
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[3], separable="no"),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[3], activate_first=2),
        ],
        "that `Conv` refuses": [
            lambda ConvBlock: ConvBlock(0, kernel_sizes=[3]),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[3], padding="full"),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[(3, 3)], strides=(1,)),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[(3, 3)], padding=("same",)),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[3, 3], padding="valid")(
                np.ones((1, 4, 1))
            ),
            lambda ConvBlock: ConvBlock(1, kernel_sizes=[3], strides=2)(
                np.ones((1, 2, 1)), mask=np.ones((1, 2))
            ),
        ],
        **decoding_refusals(1, kernel_sizes=[2]),
        "`norm` or `activation` looks at other steps": [
            lambda ConvBlock: ConvBlock(2, kernel_sizes=[1], norm="instance").initial_state(
                1, step_shape=[1]
            ),
            lambda ConvBlock, LayerNorm: ConvBlock(
                2, kernel_sizes=[1], norm=LayerNorm(axis=1, center=False, scale=False)
            ).initial_state(1, step_shape=[1]),
            lambda ConvBlock, kit: ConvBlock(
                2, kernel_sizes=[3], padding="causal", activation=lambda x: kit.ops.cumsum(x, 1)
            ).initial_state(1, step_shape=[1]),
            _decoded(_FAINT_LEAK, 1),
            _decoded(lambda kit: None, 1, activation="softmax", **near.FIRST),
            _decoded(lambda kit: kit.layers.Softmax(2), 1, **near.FIRST),
            _decoded(lambda kit: kit.layers.Reshape((4, 2)), 1),
        ],
    },
    accepts={
        "pools an example over a causal axis": [
            *map(_called, _STEPWISE_NORMS),
            *(_decoded(norm, 2, padding="causal") for norm in _STEPWISE_NORMS),
            _called(_formula(lambda ops, x: ops.cumsum(x, 1))),
            _called(lambda kit: kit.layers.Reshape((-1, 2))),  # It is tied to the channels alone.
        ],
        "counts its axis from the end": [
            _alike_in_both_layouts(-1, 1),
            _alike_in_both_layouts(1, 2),
            _alike_in_both_layouts((1, 2), (1, 2)),
            _norm_in_both_layouts(
                lambda kit: kit.layers.BatchNormalization(),
                lambda kit: kit.layers.BatchNormalization(axis=1),
            ),
            _norm_in_both_layouts(
                lambda kit: kit.layers.Softmax(-1), lambda kit: kit.layers.Softmax(1), masked=False
            ),
            *near.activations_in_both_layouts(kernel_sizes=[2, 2]),
        ],
        "`separable` or `activate_first`": _frozen_from_the_start,
        "`batch_size` or `step_shape`": near.decoding_habits(
            lambda kit: {"kernel_sizes": [2, (3, 2)]}
        ),
        "`norm` or `activation` looks at other steps": [
            near.steps_at_inference_inside_training(
                lambda kit: {
                    "kernel_sizes": [2],
                    "norm": "batch",
                    "activation": kit.layers.Dropout(0.5),
                }
            ),
            near.decodes_from_a_step_shape(
                lambda kit: {
                    "kernel_sizes": [2],
                    "norm": kit.layers.LayerNormalization(1),
                    "activation": kit.layers.Softmax(1),
                },
                first=True,
                built=False,
            ),
        ],
    },
    # Keras's batch norm scales `x` and the mean apart, by up to 1 / sqrt(epsilon), then subtracts.
    rounding_gain=lambda norm: 1e-3**-0.5 if norm == "batch" else 1.0,
    takes_mask=keeps_alignment,
    causal=lambda rank, padding, norm, training: (
        per_axis(padding, rank)[0] == "causal" and not (training and norm == "batch")
    ),
    whole_batch=lambda norm, training: training and norm == "batch",
)
class ConvBlock(Decoder):
    """Applies an activation, a convolution and a norm, in that order, once for each kernel size.

    `x = norm(Conv(activation(x)))`

    The convolutions have a bias only if there is no norm. The weights are those of `conv_0`,
    `norm_0`, `conv_1` and so on, in that order.

    Args:
        filters: The number of output channels of every convolution.
        kernel_sizes: One entry for each convolution, so `(3, 3)` makes two. An entry is a size, or
            a tuple with one for each spatial axis.
        strides: The strides of the first convolution. The others have stride 1.
        padding: As in `Conv`, for every convolution. Keras's default is `"valid"`.
        data_format: As in `Conv`. A `norm` given by name then works on the channels. One given as a
            layer sees this layout, so with channels first give it `axis=1`.
        dilation_rates: One number for all the convolutions, or an entry for each, like
            `kernel_sizes`.
        separable: Whether the convolutions are depthwise separable.
        norm: `"layer"` for `LayerNorm`, `"rms"` for `RMSNorm`,
            `"group"` for `GroupNorm` with its 8 groups, `"instance"`
            for `InstanceNorm`, `"batch"` for Keras's `BatchNormalization`, a layer, or `None`. Each
            convolution gets a new layer with the same config and the block's dtype policy. In
            training, the statistics of `"batch"` span the real positions of all replicas. They
            span all steps too, so with it a block is causal only at inference.
        activation: A Keras activation, by name or as a callable. A layer is copied as `norm` is.
        activate_first: Whether the first convolution also has the activation before it.
        kernel_initializer: Gives each kernel its first values, as in Keras.
        bias_initializer: Gives the bias its first values, as in Keras.
        depthwise_initializer: Replaces `kernel_initializer` for the depthwise kernel.
        pointwise_initializer: Replaces `kernel_initializer` for the pointwise kernel.
        kernel_regularizer: A penalty on each kernel, as in Keras.
        bias_regularizer: A penalty on the bias, as in Keras.
        depthwise_regularizer: Replaces `kernel_regularizer` for the depthwise kernel.
        pointwise_regularizer: Replaces `kernel_regularizer` for the pointwise kernel.
        kernel_constraint: Applied to each kernel after an update, as in Keras.
        bias_constraint: Applied to the bias after an update, as in Keras.
        depthwise_constraint: Replaces `kernel_constraint` for the depthwise kernel.
        pointwise_constraint: Replaces `kernel_constraint` for the pointwise kernel.

    Call arguments:
        inputs: `Float[batch *space channels]`. Only the number of channels must be known.
        mask: `Bool[batch *space]`. Each convolution applies it after the activation and updates it,
            as `Conv` does, and its norm gets the result.
        training: Passed to the norms.

    Returns:
        `Float[batch *new_space {filters}]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding along axis 1, as in `Conv`. The state is a tuple with each convolution's.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, as in `Conv`. `y` is what the
            full pass gives at inference.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `kernel_sizes` is not a list of one or more sizes, or `dilation_rates` is
            neither one rate nor as long a list.
        ValueError: If `norm` is not a known name, a layer or `None`, or is `"group"` and 8 does not
            divide `filters`.
        ValueError: If channels are first and `norm` counts its axis from the end.
        ValueError: If `norm` pools an example over a causal axis, as group norm does.
        ValueError: If a `mask` meets a `norm` that pools masked positions with real ones.
        ValueError: If `separable` or `activate_first` is not a boolean.
        ValueError: If `filters`, `strides`, `padding`, `inputs` or `mask` has a value that `Conv`
            refuses.
        ValueError: In decoding, if `padding` on axis 1 is not `"causal"` and there is more than one
            tap along it.
        ValueError: In decoding, if `batch_size` or `step_shape` is not made of sizes that fit the
            layer, or the shape of a step is unknown.
        ValueError: In decoding, if `x` or `state` has another shape than documented.
        ValueError: In decoding, if `norm` or `activation` looks at other steps.

    Examples:
        >>> block = ConvBlock(
        ...     1, kernel_sizes=[2, 2], padding="causal", norm=None, kernel_initializer="ones"
        ... )
        >>> block(np.array([[[1.0], [-5.0], [2.0], [0.0]]]))[0, :, 0]
        [1.000, 2.000, 3.000, 4.000]
        >>> first, state = block.step(np.array([[[1.0], [-5.0]]]), block.initial_state(1))
        >>> block.step(np.array([[[2.0]]]), state)[0]
        [[[3.000]]]

    References:
        Kaiser, Gomez and Chollet, 2017, "Depthwise Separable Convolutions for Neural Machine
        Translation", arXiv:1706.03059.
    """

    filters: int
    _: KW_ONLY
    kernel_sizes: Sequence[Sizes]
    strides: Sizes = 1
    padding: Padding = "same"
    data_format: str | None = None
    dilation_rates: int | Sequence[Sizes] = 1
    separable: bool = False
    norm: Any = "layer"
    activation: Any = "relu"
    activate_first: bool = True
    kernel_initializer: Any = "glorot_uniform"
    bias_initializer: Any = "zeros"
    depthwise_initializer: Any = None
    pointwise_initializer: Any = None
    kernel_regularizer: Any = None
    bias_regularizer: Any = None
    depthwise_regularizer: Any = None
    pointwise_regularizer: Any = None
    kernel_constraint: Any = None
    bias_constraint: Any = None
    depthwise_constraint: Any = None
    pointwise_constraint: Any = None

    def _convolutions(self) -> list[Conv]:
        keywords = {name: getattr(self, name) for name in WEIGHT_KEYWORDS}
        rates = per_convolution(self.dilation_rates, len(self.kernel_sizes))
        return [
            Conv(
                self.filters,
                size,
                self.strides if i == 0 else 1,
                self.padding,
                dilation_rate=rates[i],
                separable=self.separable,
                use_bias=self.norm is None,
                **keywords,
            )
            for i, size in enumerate(self.kernel_sizes)
        ]

    def _norm(self) -> Any:
        return _NORMS[self.norm.lower()]() if isinstance(self.norm, str) else self.norm

    def weights(self, input_shape: Shape) -> list[Weight]:
        weights, x = [], np.zeros(input_shape)
        for i, conv in enumerate(self._convolutions()):
            weights += [weight.under(f"conv_{i}") for weight in conv.weights(x.shape)]
            x = conv(x)
            if self.norm is not None:
                weights += [weight.under(f"norm_{i}") for weight in self._norm().weights(x.shape)]
        return weights

    def call(self, inputs: Array, weights: Weights, mask: Array | None, training: bool) -> Result:
        x, state = inputs, dict[str, Array]()
        for i, conv in enumerate(self._convolutions()):
            if i > 0 or self.activate_first:
                x = activate(x, self.activation)
            result = conv.run(weights, under=f"conv_{i}", inputs=x, mask=mask)
            x, mask = result.outputs, result.mask
            if self.norm is not None:
                result = self._norm().run(
                    weights, under=f"norm_{i}", inputs=x, mask=mask, training=training
                )
                x = result.outputs
                state.update(result.state)
        return Result(x, state=state, mask=mask)
