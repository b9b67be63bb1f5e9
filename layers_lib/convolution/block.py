"""A stack of activations, convolutions and norms."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import keras

from layers_lib._backends.private_keras.attachments import set_mask
from layers_lib._core.arguments import boolean, whole_number
from layers_lib._core.decoding import Stepper, sequence_shape, steps_and_mask
from layers_lib._core.layout import LayerWithLayout
from layers_lib._core.masks import checked_mask
from layers_lib._core.options import serialized_options, weight_options
from layers_lib._core.shapes import Shape, shape_of
from layers_lib._core.templates import Template, check_stepwise
from layers_lib._core.windows import (
    Padding,
    Sizes,
    check_same_rank,
    checked_padding,
    checked_sizes,
    is_sequence,
    mask_after,
    shape_after,
    windows_for,
)
from layers_lib.convolution.conv import Conv
from layers_lib.normalization.templates import NormTemplate, Reach, reach_of


@keras.saving.register_keras_serializable(package="layers_lib")
class ConvBlock(LayerWithLayout):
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

    def __init__(
        self,
        filters: int,
        *,
        kernel_sizes: Sequence[Sizes],
        strides: Sizes = 1,
        padding: Padding = "same",
        data_format: str | None = None,
        dilation_rates: int | Sequence[Sizes] = 1,
        separable: bool = False,
        norm: Any = "layer",
        activation: Any = "relu",
        activate_first: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        depthwise_initializer: Any = None,
        pointwise_initializer: Any = None,
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        depthwise_regularizer: Any = None,
        pointwise_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        depthwise_constraint: Any = None,
        pointwise_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format=data_format, **kwargs)
        self.filters = whole_number("filters", filters, minimum=1)
        self.kernel_sizes, self.dilation_rates = _per_convolution(kernel_sizes, dilation_rates)
        self.strides = checked_sizes("strides", strides)
        self.padding = checked_padding(padding)
        self.separable = boolean("separable", separable)
        self.activate_first = boolean("activate_first", activate_first)
        self._weight_options = weight_options(
            self.separable,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            depthwise_initializer=depthwise_initializer,
            pointwise_initializer=pointwise_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            depthwise_regularizer=depthwise_regularizer,
            pointwise_regularizer=pointwise_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            depthwise_constraint=depthwise_constraint,
            pointwise_constraint=pointwise_constraint,
        )
        check_same_rank(*(pair for pairs in self._geometries() for pair in pairs))
        self._activation = Template.of_activation(activation).as_activation_in(self._layout)
        self._given_norm = None if norm is None else NormTemplate.of_norm(norm)
        self._norm = self._given_norm and self._given_norm.as_norm_in(self._layout)
        self._norm_reach = Reach()
        self._built_shape: Shape | None = None
        if self._norm and self._norm.pools_space and "causal" in self.padding:
            self._refuse_pooling_norm()  # Any other shows what it does only in `build`.
        if self._norm and self._norm.source == "group" and self.filters % 8:
            raise ValueError(
                "`norm='group'` makes 8 groups, which must divide `filters`. For another number, "
                f"use `norm=GroupNorm(groups)`. Received: filters={filters}"
            )
        parts = [part for i in range(len(self.kernel_sizes)) for part in self._stage(i)]
        self.layers = [layer for layer, _ in parts]
        self._templates = tuple(template for _, template in parts)
        if not self.trainable:  # Keras's constructor does not pass this on.
            for layer in self.layers:
                layer.trainable = False

    def _stage(self, i: int) -> Iterator[tuple[Any, Any]]:
        """Yields each layer with its template, if any. Between them, all is channels last."""
        if (i or self.activate_first) and self._activation.source is not keras.activations.linear:
            yield self._activation.make(f"activation_{i}", self.dtype_policy), self._activation
        conv = Conv(
            self.filters,
            self.kernel_sizes[i],
            1 if i else self.strides,
            self.padding,
            data_format="channels_last",
            dilation_rate=self.dilation_rates[i],
            separable=self.separable,
            use_bias=self._norm is None,
            name=f"conv_{i}",
            dtype=self.dtype_policy,
            **self._weight_options,
        )
        yield conv, None
        if self._norm:
            yield self._norm.make(f"norm_{i}", self.dtype_policy), self._norm

    def _geometries(self) -> list[list[tuple[str, Any]]]:
        """Returns each convolution's window, under the names that this layer's users know."""
        return [
            [
                ("kernel_sizes", size),
                ("strides", 1 if i else self.strides),
                ("padding", self.padding),
                ("dilation_rates", self.dilation_rates[i]),
            ]
            for i, size in enumerate(self.kernel_sizes)
        ]

    def _refuse_pooling_norm(self) -> NoReturn:
        raise ValueError(
            "A causal block cannot have a `norm` that pools an example over time: the future would "
            "change the past. Use `norm='layer'`. "
            f"Received: padding={self.padding!r}, norm={self._norm and self._norm.source}"
        )

    def build(self, input_shape: Shape) -> None:
        output_shape = self.compute_output_shape(input_shape)
        if self._norm:
            self._norm_reach = reach_of(self._norm, self._layout.shape_to_last(output_shape))
        shape = self._layout.shape_to_last(input_shape)
        windows = windows_for(shape, *self._geometries()[0])
        if any(windows[axis - 1].padding == "causal" for axis in self._norm_reach.looks_ahead):
            self._refuse_pooling_norm()
        x = keras.KerasTensor(shape, self.compute_dtype)
        for layer, template in zip(self.layers, self._templates, strict=True):
            x = template.call(layer, x) if template else layer(x)
        self._built_shape = tuple(input_shape)
        self.input_spec = self._layout.input_spec(input_shape)

    def call(self, inputs: Any, mask: Any = None, training: bool = False) -> Any:
        x = self._layout.to_last(inputs)
        masks = iter(self._masks(inputs, mask))
        for layer, template in zip(self.layers, self._templates, strict=True):
            # A convolution's output carries the new mask to its norm.
            x = (
                layer(x, mask=next(masks))
                if isinstance(layer, Conv)
                else template.call(layer, x, training=training)
            )
        return self._layout.from_last(x)

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> tuple[Any, ...]:
        """Returns the state before the first step. The class's docstring has the details."""
        shape = sequence_shape(self, self._built_shape, step_shape)
        shape, state = self._layout.shape_to_last(shape), []
        for layer in self.layers:
            if isinstance(layer, Conv):
                state.append(layer.initial_state(batch_size, step_shape=shape[2:]))
                shape = layer.compute_output_shape(shape)
        check_stepwise("activation", self._activation, shape)
        if self._norm:
            check_stepwise("norm", self._norm, shape)
        return tuple(state)

    def step(self, x: Any, state: Any, *, mask: Any = None) -> tuple[Any, tuple[Any, ...]]:
        """Returns the outputs for the next steps, `x`, and the state after them."""
        x, mask = steps_and_mask(self, x, mask)
        masks = iter(self._masks(x, mask))
        x = self._layout.to_last(x)
        stepper = Stepper(state, len(self.kernel_sizes))
        for layer, template in zip(self.layers, self._templates, strict=True):
            if isinstance(layer, Conv):
                x = stepper(layer, x, mask=next(masks))
            else:
                x = template.call(layer, x, training=False)
        x = self._layout.from_last(x)
        set_mask(x, next(masks))
        return x, stepper.after

    def _masks(self, inputs: Any, mask: Any) -> list[Any]:
        """Returns the mask that goes into each convolution, and the one that comes out."""
        if mask is None:
            return [None] * (len(self.kernel_sizes) + 1)
        if self._norm_reach.reads_padding:
            raise ValueError(
                "A `mask` cannot go through a `norm` that pools masked positions with real ones. "
                f"Use `norm='layer'`. Received: a mask, and norm={self._norm and self._norm.source}"
            )
        masks = [checked_mask(mask, inputs, self._layout)]
        for geometry in self._geometries():
            windows = windows_for((*shape_of(masks[-1]), self.filters), *geometry)
            masks.append(mask_after(masks[-1], windows))
        return masks

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return self._masks(inputs, previous_mask)[-1]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        shape = tuple(input_shape)
        for geometry in self._geometries():
            windows = windows_for(shape, *geometry, layout=self._layout)
            shape = shape_after(shape, windows, self.filters, self._layout)
        return shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "filters": self.filters,
            "kernel_sizes": self.kernel_sizes,
            "strides": self.strides,
            "padding": self.padding,
            "dilation_rates": self.dilation_rates,
            "separable": self.separable,
            "norm": self._given_norm and self._given_norm.serialized(),
            "activation": self._activation.serialized(),
            "activate_first": self.activate_first,
            **serialized_options(self._weight_options),
        }


def _per_convolution(kernel_sizes: Any, dilation_rates: Any) -> tuple[Any, Any]:
    """Returns both as tuples with a checked entry for each convolution."""
    if not (is_sequence(kernel_sizes) and len(kernel_sizes)):
        raise ValueError(
            "`kernel_sizes` must list one size for each convolution, as in `[3]` or "
            f"`[(1, 3), (3, 1)]`. Received: kernel_sizes={kernel_sizes!r}"
        )
    if not is_sequence(dilation_rates):
        dilation_rates = [dilation_rates] * len(kernel_sizes)
    if len(dilation_rates) != len(kernel_sizes):
        raise ValueError(
            "`dilation_rates` must be one number, or have an entry for each of `kernel_sizes`. "
            f"Received: dilation_rates={dilation_rates!r}, kernel_sizes={kernel_sizes!r}"
        )
    return (
        tuple(checked_sizes("kernel_sizes", size) for size in kernel_sizes),
        tuple(checked_sizes("dilation_rates", rate) for rate in dilation_rates),
    )
