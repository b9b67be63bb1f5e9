"""The feed-forward block."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from layers_lib._backends.private_keras.attachments import set_mask
from layers_lib._core import ragged
from layers_lib._core.arguments import boolean, whole_number
from layers_lib._core.decoding import Stepper, sequence_shape, steps_and_mask
from layers_lib._core.ragged import is_ragged
from layers_lib._core.shapes import Shape
from layers_lib._core.templates import Template, check_stepwise, is_stepwise
from layers_lib._core.windows import Sizes, checked_sizes, is_sequence
from layers_lib.blocks._parts import Block, size_keeping_padding
from layers_lib.convolution.conv import Conv


@keras.saving.register_keras_serializable(package="layers_lib")
class FeedForward(Block):
    """The Transformer's feed-forward block: dense, gated or convolutional.

    `y = output(dropout(activation(hidden(x))))`

    With `gated`, `hidden` is twice as wide, and its first half is multiplied by the activation of
    its second. That is GLU with `"sigmoid"`, SwiGLU with `"silu"` and GEGLU with `"gelu"`. The
    weights are those of `hidden`, then those of `output`.

    Args:
        hidden_units: The depth between the two.
        units: The depth of the outputs. `None` means that of the inputs.
        activation: A Keras activation, by name or as a callable.
        gated: Whether to use a gated linear unit.
        kernel_sizes: The kernel sizes of `hidden` and `output`. A size of 1 makes a Keras `Dense`,
            and any other, which may be per axis, a `Conv`.
        padding: `"same"` or `"causal"`, for the convolutions.
        separable: Whether the convolutions are depthwise separable.
        use_bias: Whether the two have biases.
        rate: The probability of dropping a hidden unit in training, as in `Dropout`.
        shared_axes: The axis or axes along which one draw is shared, as in `Dropout`.
        seed: Makes the sequence of draws repeatable.
        kernel_initializer: Gives each kernel its first values, as in Keras.
        kernel_regularizer: A penalty on each kernel, as in Keras.

    Call arguments:
        inputs: `Float[batch time depth]`. Dense blocks take any rank from 2, and convolutional ones
            1 to 3 spatial axes. The depth is last, whatever Keras's `image_data_format()`. It may
            be ragged, and then so are the outputs.
        mask: `Bool[batch time]`. The convolutions see masked positions as zeros. It is passed on.
        training: Whether to drop.

    Returns:
        `Float[batch time new_depth]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding, as in `Conv`. The state is a tuple with each convolution's.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, with no dropout.

    Raises:
        ValueError: If `hidden_units` or `units` is not a positive whole number.
        ValueError: If `kernel_sizes` is not a pair of sizes.
        ValueError: If `activation` or `padding` is not one of its options.
        ValueError: If `gated`, `separable` or `use_bias` is not a boolean.
        ValueError: If `Dropout` would refuse `rate`, `shared_axes` or `seed`.
        ValueError: If `inputs` has no known depth, or too few axes.
        ValueError: In decoding, if there is a convolution and `padding` is not `"causal"`.

    Examples:
        >>> x = np.array([[[1.0, 2.0], [-4.0, 1.0]]])
        >>> FeedForward(4, kernel_initializer="ones")(x)
        [[[12.000, 12.000], [0.000, 0.000]]]
        >>> FeedForward(4, 1, gated=True, kernel_initializer="ones")(x)
        [[[36.000], [0.000]]]

    References:
        Vaswani et al., 2017, "Attention Is All You Need", arXiv:1706.03762. Shazeer, 2020, "GLU
        Variants Improve Transformer", arXiv:2002.05202.
    """

    def __init__(
        self,
        hidden_units: int,
        units: int | None = None,
        *,
        activation: Any = "relu",
        gated: bool = False,
        kernel_sizes: Sequence[Sizes] = (1, 1),
        padding: str = "same",
        separable: bool = False,
        use_bias: bool = True,
        rate: float = 0.0,
        shared_axes: int | Sequence[int] = (),
        seed: int | None = None,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(rate, seed, kernel_initializer, kernel_regularizer, shared_axes, **kwargs)
        self.hidden_units = whole_number("hidden_units", hidden_units, minimum=1)
        self.units = None if units is None else whole_number("units", units, minimum=1)
        self._activation = Template.of_activation(activation)
        self.gated = boolean("gated", gated)
        if not (is_sequence(kernel_sizes) and len(kernel_sizes) == 2):
            raise ValueError(
                "`kernel_sizes` must be a pair, for the hidden layer and the output, as in "
                f"`(3, 1)`. Received: kernel_sizes={kernel_sizes!r}"
            )
        self.kernel_sizes = tuple(checked_sizes("kernel_sizes", k) for k in kernel_sizes)
        self.padding = size_keeping_padding(padding)
        self.separable = boolean("separable", separable)
        self.use_bias = boolean("use_bias", use_bias)

    def build(self, input_shape: Shape) -> None:
        units = self.compute_output_shape(input_shape)[-1]
        hidden_shape = (*input_shape[:-1], self.hidden_units)
        width = self.hidden_units * (2 if self.gated else 1)
        self.hidden_layer = self._projection("hidden", input_shape, width, self.kernel_sizes[0])
        self.activation_layer = self._activation.make("activation", self.dtype_policy)
        self.activation_layer.trainable = self.trainable
        self.activation_layer(keras.KerasTensor(hidden_shape, self.compute_dtype))
        self.dropout.build(hidden_shape)
        self.output_layer = self._projection("output", hidden_shape, units, self.kernel_sizes[1])
        rank = None if self.kernel_sizes == (1, 1) else len(input_shape)
        self.input_spec = keras.InputSpec(ndim=rank, min_ndim=2, axes={-1: input_shape[-1]})
        self._built_shape = tuple(input_shape)

    def _projection(self, name: str, shape: Shape, width: Any, size: Sizes) -> Any:
        if size == 1:
            return self._dense(name, shape, width, use_bias=self.use_bias)
        options = {"separable": self.separable, "use_bias": self.use_bias}
        return self._conv(name, shape, width, size, 1, self.padding, **options)

    def call(self, inputs: Any, mask: Any = None, training: bool = False) -> Any:
        if is_ragged(inputs):
            hidden_shape = (*inputs.shape[:-1], self.hidden_units)
            if not is_stepwise(self._activation, hidden_shape):
                ragged.refuse(inputs, "With an `activation` that looks at other steps, `inputs`")
        axes = None if self._convolutions() else self.dropout.shared_axes
        x, mask, restore = ragged.as_dense(inputs, mask, axes=axes, depth=self.input_spec.axes[-1])
        return restore(self._run(x, lambda conv, x: conv(x, mask=mask), training))

    def _run(self, x: Any, convolve: Callable[[Any, Any], Any], training: bool) -> Any:
        def project(layer: Any, x: Any) -> Any:
            return convolve(layer, x) if isinstance(layer, Conv) else layer(x)

        h = project(self.hidden_layer, x)
        if self.gated:
            value, gate = ops.split(h, 2, -1)
            h = value * self.activation_layer(gate)
        else:
            h = self.activation_layer(h)
        return project(self.output_layer, self.dropout(h, training=training))

    def _convolutions(self) -> list[Any]:
        return [part for part in (self.hidden_layer, self.output_layer) if isinstance(part, Conv)]

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> tuple[Any, ...]:
        """Returns the state before the first step."""
        shape = sequence_shape(self, self._built_shape, step_shape)
        check_stepwise("activation", self._activation, (*shape[:-1], self.hidden_units))
        return tuple(
            conv.initial_state(batch_size, step_shape=(*shape[2:-1], conv.input_spec.axes[-1]))
            for conv in self._convolutions()
        )

    def step(self, x: Any, state: Any, *, mask: Any = None) -> tuple[Any, tuple[Any, ...]]:
        """Returns the outputs for the next steps, `x`, and the state after them."""
        x, mask = steps_and_mask(self, x, mask)
        stepper = Stepper(state, len(self._convolutions()))
        y = self._run(x, functools.partial(stepper, mask=mask), training=False)
        set_mask(y, mask)
        return y, stepper.after

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 2 or not isinstance(input_shape[-1], int):
            raise ValueError(
                "`inputs` must be one tensor with a batch axis and a known depth. "
                f"Received: inputs of shape {input_shape}"
            )
        return (*input_shape[:-1], self.units or input_shape[-1])

    def get_config(self) -> dict[str, Any]:
        names = ("hidden_units", "units", "gated", "kernel_sizes", "padding", "separable")
        own = {name: getattr(self, name) for name in (*names, "use_bias")}
        own |= {
            "activation": self._activation.serialized(),
            "shared_axes": self.dropout.shared_axes,
        }
        return super().get_config() | own
