"""The spec of the convolution layer."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Kit, Result, Shape, Weight, Weights, choice, spec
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
    positions_read,
    room_for,
    steps_causally,
)


def _correlate(x: Array, kernel: Array, reads: list[Array]) -> Array:
    """Sums each tap's matrix product. Filters are split evenly between groups of channels."""
    *sizes, width, filters = kernel.shape
    groups = x.shape[-1] // width
    y = np.zeros((len(x), *map(len, reads), groups, filters // groups))
    for tap in np.ndindex(*sizes):
        seen = x
        for axis, (read, index) in enumerate(zip(reads, tap, strict=True), start=1):
            seen = _take_or_zero(seen, read[:, index], axis)
        seen = seen.reshape(*seen.shape[:-1], groups, width)
        y = y + np.einsum("...gc,cgf->...gf", seen, kernel[tap].reshape(width, groups, -1))
    return y.reshape(*y.shape[:-2], filters)


def _take_or_zero(x: Array, positions: Array, axis: int) -> Array:
    inside = (positions >= 0) & (positions < x.shape[axis])
    taken = np.take(x, positions, axis, mode="clip")
    return np.where(inside.reshape(-1, *[1] * (x.ndim - axis - 1)), taken, 0)


def _too_short(kernel_size: Sizes, shape: list[int | None]) -> Callable[..., None]:
    """A trigger that traces the layer for `shape`, and then gives the unknown axis a size of 2."""

    def trigger(Conv: Any, kit: Kit) -> None:
        traced = kit.traced(Conv(1, kernel_size, padding="valid"), shape)
        traced(kit.ops.ones([size or 2 for size in shape]))

    return trigger


def _step_from_a_float64_state(Conv: Any, kit: Kit) -> None:
    layer = Conv(1, 2, padding="causal")
    state = kit.ops.convert_to_numpy(layer.initial_state(1, step_shape=[1]))
    layer.step(np.ones((1, 1, 1)), state.astype("float64"))


def _builds_its_activation(Conv: Any, kit: Kit) -> None:
    layer = Conv(3, 2, activation=kit.layers.PReLU(shared_axes=1))
    layer.build((None, None, 2))
    assert sorted(tuple(weight.shape) for weight in layer.weights) == [(1, 3), (2, 2, 3), (3,)]


@spec(
    cases={
        "rank": choice(1, 2, 3),
        "groups": choice(1, 2, 3),
        "channels": lambda groups: choice(groups, 2 * groups, 3 * groups),
        "filters": lambda groups: choice(groups, 2 * groups),
        "kernel_size": lambda rank: one_or_per_axis(st.integers(1, 4 if rank < 3 else 3), rank),
        "strides": lambda rank: one_or_per_axis(choice(1, 2, 3.0), rank),
        "padding": lambda rank: one_or_per_axis(PADDINGS, rank),
        "dilation_rate": lambda rank: one_or_per_axis(choice(1, 2, 3), rank),
        "space": lambda rank, kernel_size, strides, padding, dilation_rate: room_for(
            rank, [kernel_size], strides, padding, [dilation_rate]
        ),
        "separable": choice(False, True),
        "activation": choice(None, "relu", "tanh", "Tanh", ACTIVATION_LAYER),
        "use_bias": choice(True, False),
        **WEIGHT_KEYWORDS,
        "data_format": DATA_FORMATS,
    },
    raises={
        "`data_format` is unknown": {"data_format": "NCHW"},
        "is not a positive whole number": [
            lambda Conv: Conv(0, 3),
            lambda Conv: Conv(1, (3, 0)),
            lambda Conv: Conv(1, 3, strides=1.5),
            lambda Conv: Conv(1, 3, dilation_rate=-1),
            lambda Conv: Conv(1, 3, groups=0),
        ],
        "`padding` or `activation`": [
            lambda Conv: Conv(1, 3, padding="full"),
            lambda Conv: Conv(1, 3, activation="rlu"),
        ],
        "`separable` or `use_bias`": [
            lambda Conv: Conv(1, 3, separable="no"),
            lambda Conv: Conv(1, 3, use_bias=2),
        ],
        "are not for one number of axes": [
            lambda Conv: Conv(1, ()),
            lambda Conv: Conv(1, (3, 3, 3, 3)),
            lambda Conv: Conv(1, (3, 3), strides=(1, 1, 1)),
            lambda Conv: Conv(1, 3, padding=("same",), dilation_rate=(1, 1)),
        ],
        "`groups` does not divide": [
            lambda Conv: Conv(3, 1, groups=2),
            lambda Conv: Conv(2, 1, groups=2)(np.ones((1, 4, 3))),
        ],
        "without `separable`": [
            lambda Conv: Conv(1, 3, depthwise_initializer="ones"),
            lambda Conv: Conv(1, 3, pointwise_regularizer="l2"),
        ],
        "`inputs` does not have": [
            lambda Conv: Conv(1, 3)(np.ones((2, 3))),
            lambda Conv: Conv(1, 1)(np.ones((1, 1, 1, 1, 1, 1))),
            lambda Conv: Conv(1, 3)(np.ones((1, 0, 1))),
            lambda Conv: Conv(1, 3)(np.ones((1, 4, 0))),
            lambda Conv: Conv(1, (3, 3))(np.ones((1, 4, 1))),
            lambda Conv: Conv(1, 3, padding="valid", dilation_rate=2)(np.ones((1, 4, 1))),
        ],
        "turns out too short": [_too_short(3, [1, None, 1]), _too_short((2, 3), [1, 4, None, 1])],
        "`mask` has another shape": [
            lambda Conv: Conv(1, 3)(np.ones((2, 4, 1)), mask=np.ones((1, 4), bool)),
            lambda Conv: Conv(1, 3, strides=2)(np.ones((1, 4, 1)), mask=np.ones((1, 4), bool)),
        ],
        **decoding_refusals(1, 2),
        "`activation` looks at other steps": [
            lambda Conv, kit: Conv(1, 1, activation=kit.layers.Softmax(1)).initial_state(
                1, step_shape=[1]
            ),
            lambda Conv: Conv(2, 1, activation="softmax", **near.FIRST).initial_state(
                1, step_shape=[1]
            ),
        ],
    },
    accepts={
        "`x` or `state`": _step_from_a_float64_state,
        "`padding` or `activation`": [
            *near.activations_in_both_layouts(kernel_size=2),
            _builds_its_activation,
        ],
        "`batch_size` or `step_shape`": near.decoding_habits(lambda kit: {"kernel_size": (3, 2)}),
        "`activation` looks at other steps": near.decodes_from_a_step_shape(
            lambda kit: {"kernel_size": 2, "activation": kit.layers.Softmax(1)},
            first=True,
            built=False,
        ),
    },
    takes_mask=keeps_alignment,
    causal=steps_causally,
)
class Conv(Decoder):
    """Convolves along one to three spatial axes, as the rank of the inputs decides.

    Along each axis, `y[i] = activation(sum(x[i * stride + j * dilation - before] @ kernel[j]) +
    bias)`, where `j` runs over the taps and `x` is zero beyond its ends. With
    `span = (kernel_size - 1) * dilation + 1`, `padding` sets `before` and the number of outputs:

    - `"valid"`: 0, and `ceil((length - span + 1) / stride)` outputs.
    - `"same"`: half of the zeros needed, rounded down, and `ceil(length / stride)` outputs.
    - `"causal"`: `span - 1`, and `ceil(length / stride)` outputs. Output `i` sees nothing after
      input `i * stride`.

    Inputs too short for one `"valid"` output are an error. Where a graph learns their length only
    at run time, it is an `InvalidArgumentError`, or an empty result under XLA.

    The weights are `kernel`, or `depthwise_kernel` and `pointwise_kernel`, then `bias`. They are
    interchangeable with those of Keras's convolutions.

    Args:
        filters: The number of output channels.
        kernel_size: The number of taps. This and the next three are one value for all spatial axes,
            or a tuple with one for each.
        strides: The step between windows.
        padding: `"valid"`, `"same"` or `"causal"`, as in `("causal", "same")`. Keras's default is
            `"valid"`.
        data_format: `"channels_last"`, or `"channels_first"` for inputs and outputs with their
            channels on axis 1. `None` means Keras's `image_data_format()` when the layer is made,
            and a stored layer keeps its own. The weights and the mask have the same shapes in both.
            As in Keras, `activation` sees the outputs in this layout.
        dilation_rate: The step between taps. It may be combined with `strides`.
        separable: Whether to convolve each channel alone, then mix channels position by position.
        groups: Splits the channels and the filters into this many consecutive groups that do not
            mix. With `separable`, it applies to the pointwise kernel.
        activation: A Keras activation, by name or as a callable.
        use_bias: Whether to add `bias`.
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
        mask: `Bool[batch *space]`. Masked inputs count as zeros, so trailing padding never changes
            a real output. A `"valid"` output is real if all that its taps read is; any other is
            real if input `i * stride` is.

    Returns:
        `Float[batch *new_space {filters}]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding along axis 1. The state is a tensor of the last `span - 1` inputs, zeros at
            first, so neither its shape nor the cost of a step changes. `batch_size` may be a
            tensor. `step_shape` is the inputs' shape without its first two axes, by default the one
            that the layer was built on. Giving it builds an unbuilt layer. With channels first,
            decoding is along axis 2 instead: `step_shape` then leaves out axes 0 and 2, and the
            state is still channels last. Only a layer with a cache, such as `Attention`, has a use
            for `max_length`.
        step: `step(x, state, *, mask=None)` returns `(y, state)`. `x` holds the next one or more
            steps, and `y` is what the full pass gives for them. With a stride on axis 1, `x` holds
            a multiple of it; where a graph learns otherwise only at run time, that is an
            `InvalidArgumentError`, or NaN under XLA. `mask` is by default the Keras mask of `x`.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `filters`, `groups` or an entry of `kernel_size`, `strides` or
            `dilation_rate` is not a positive whole number.
        ValueError: If `padding` or `activation` is unknown.
        ValueError: If `separable` or `use_bias` is not a boolean.
        ValueError: If the tuples among `kernel_size`, `strides`, `padding` and `dilation_rate` are
            not for one number of axes, from 1 to 3.
        ValueError: If `groups` does not divide both `filters` and the number of channels.
        ValueError: If a depthwise or pointwise keyword is given without `separable`.
        ValueError: If `inputs` does not have 1 to 3 spatial axes, as many as the tuples given, each
            long enough for one output, and at least one channel.
        InvalidArgumentError: If an axis of `inputs` whose size was unknown turns out too short.
        ValueError: If `mask` has another shape than documented, or meets `"same"` padding with
            `strides` above 1, whose alignment depends on the length. Use `"causal"` there.
        ValueError: In decoding, if `padding` on axis 1 is not `"causal"` and there is more than one
            tap along it.
        ValueError: In decoding, if `batch_size` or `step_shape` is not made of sizes that fit the
            layer, or the shape of a step is unknown.
        ValueError: In decoding, if `x` or `state` has another shape than documented.
        ValueError: In decoding, if `activation` looks at other steps.

    Examples:
        >>> steps = np.arange(1.0, 7.0).reshape(1, 6, 1)
        >>> Conv(1, 2, padding="causal", dilation_rate=2, kernel_initializer="ones")(steps)[0, :, 0]
        [1.000, 2.000, 4.000, 6.000, 8.000, 10.000]
        >>> Conv(1, 2, strides=2, padding="causal", kernel_initializer="ones")(steps)[0, :, 0]
        [1.000, 5.000, 9.000]
        >>> Conv(1, np.array([2, 2]), kernel_initializer="ones")(np.ones((1, 2, 2, 1)))[0, :, :, 0]
        [[4.000, 2.000], [2.000, 1.000]]
        >>> conv = Conv(1, 2, strides=2, padding="causal", kernel_initializer="ones")
        >>> first, state = conv.step(steps[:, :2], conv.initial_state(1, step_shape=[1]))
        >>> conv.step(steps[:, 2:], state)[0][0, :, 0]
        [5.000, 9.000]

    References:
        van den Oord et al., 2016, "WaveNet: A Generative Model for Raw Audio", arXiv:1609.03499.
        Chollet, 2017, "Xception: Deep Learning with Depthwise Separable Convolutions",
        arXiv:1610.02357.
    """

    filters: int
    kernel_size: Sizes
    strides: Sizes = 1
    padding: Padding = "same"
    _: KW_ONLY
    data_format: str | None = None
    dilation_rate: Sizes = 1
    separable: bool = False
    groups: int = 1
    activation: Any = None
    use_bias: bool = True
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

    def weights(self, input_shape: Shape) -> list[Weight]:
        rank, channels = len(input_shape) - 2, input_shape[-1]
        sizes = per_axis(self.kernel_size, rank)
        mixing = (channels // self.groups, self.filters)
        bias = [self._weight("bias", (self.filters,), "bias")] if self.use_bias else []
        if not self.separable:
            return [self._weight("kernel", (*sizes, *mixing), "kernel"), *bias]
        return [
            self._weight("depthwise_kernel", (*sizes, channels, 1), "depthwise", "kernel"),
            self._weight("pointwise_kernel", (1,) * rank + mixing, "pointwise", "kernel"),
            *bias,
        ]

    def _weight(self, name: str, shape: Shape, *prefixes: str) -> Weight:
        def first_given(kind: str) -> Any:
            return next(filter(None, (getattr(self, f"{p}_{kind}") for p in prefixes)), None)

        return Weight(
            name,
            shape,
            first_given("initializer"),
            regularizer=first_given("regularizer"),
            constraint=first_given("constraint"),
        )

    def call(self, inputs: Array, weights: Weights, mask: Array | None) -> Result:
        rank = inputs.ndim - 2
        geometry = (self.kernel_size, self.strides, self.padding, self.dilation_rate)
        axes = list(zip(inputs.shape[1:-1], *(per_axis(v, rank) for v in geometry), strict=True))
        reads = [positions_read(*axis) for axis in axes]
        x = inputs if mask is None else np.where(mask[..., None], inputs, 0)
        if self.separable:
            x = _correlate(x, weights["depthwise_kernel"].swapaxes(-1, -2), reads)
            in_place = [np.arange(len(read))[:, None] for read in reads]
            x = _correlate(x, weights["pointwise_kernel"], in_place)
        else:
            x = _correlate(x, weights["kernel"], reads)
        if mask is not None:
            for axis, (length, _, stride, padding, _) in enumerate(axes, start=1):
                own = np.arange(0, length, stride)[:, None]
                deciding = reads[axis - 1] if padding == "valid" else own
                mask = np.asarray(np.take(mask, deciding, axis).all(axis + 1))
        return Result(activate(x + weights.get("bias", 0), self.activation), mask=mask)
