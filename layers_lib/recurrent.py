"""The simple recurrent unit."""

from typing import Any

import keras
from keras import ops

from layers_lib._backends import backend, specialized
from layers_lib._backends.private_keras.attachments import set_mask
from layers_lib._backends.private_keras.calls import autocast_to
from layers_lib._core import ragged
from layers_lib._core.affine import Affine
from layers_lib._core.arguments import boolean, whole_number
from layers_lib._core.decoding import (
    checked_batch_size,
    checked_state,
    sequence_shape,
    steps_and_mask,
)
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.masks import checked_mask, mask_of, zeroed
from layers_lib._core.shapes import Shape, can_be_equal, shape_of, with_checked_shape, with_shape
from layers_lib._core.templates import Template, check_stepwise
from layers_lib._core.tensors import as_tensor


@keras.saving.register_keras_serializable(package="layers_lib")
class SRU(Affine):
    """A recurrent layer whose only matrix product is done for all the steps at once.

    `candidate, f, r = split(x @ kernel + bias)`, and the gates `f` and `r` go through a sigmoid:

    - `c[t] = f[t] * c[t - 1] + (1 - f[t]) * candidate[t]`, starting from `initial_state`
    - `y[t] = r[t] * activation(c[t]) + (1 - r[t]) * x[t]`

    If `units` differs from the inputs' depth, the product has a fourth part, which stands in for
    `x` in the last line. The cell `c` is kept in at least float32. The weights are `kernel`, then
    `bias`.

    It goes inside `keras.layers.Bidirectional` as a Keras layer with `return_sequences=True` does.

    Args:
        units: The depth of the outputs. `None` means that of the inputs.
        activation: A Keras activation, by name or as a function.
        use_bias: Whether to add `bias`.
        kernel_initializer: As in Keras.
        bias_initializer: As in Keras.
        kernel_regularizer: As in Keras.
        bias_regularizer: As in Keras.
        kernel_constraint: As in Keras.
        bias_constraint: As in Keras.
        go_backwards: Whether to reverse the steps first. As in Keras, the outputs stay reversed.
            So does their mask.
        zero_output_for_mask: Whether masked steps give zeros. `Bidirectional` turns it on.

    Call arguments:
        inputs: `Float[batch time depth]`. Only the depth must be known.
        mask: `Bool[batch time]`. A masked step leaves the cell as it is, and its input counts as
            zeros. The mask is passed on.
        initial_state: `Float[batch width]`, or a list of one. The cell before the first step, as
            wide as the outputs. By default zeros.

    Returns:
        `Float[batch time new_depth]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` returns a
            cell of zeros, `[batch, units]`. Giving `step_shape`, which is `(depth,)`, builds an
            unbuilt layer.
        step: `step(x, state, *, mask=None)` runs one or more steps from any cell, and returns
            `(y, state)`. Gradients flow through both states.

    Raises:
        ValueError: If `units` is not a positive whole number.
        ValueError: If `activation` is unknown, or `use_bias` is not a boolean.
        ValueError: If `go_backwards` or `zero_output_for_mask` is not a boolean.
        ValueError: If `inputs` is not a batch of sequences of known depth and one or more steps.
        ValueError: If `mask` or `initial_state` has another shape than documented.
        ValueError: In decoding, if `step_shape`, `x` or `state` has another shape than documented.
        ValueError: In decoding, if `activation` looks at other steps, or with `go_backwards`.

    Examples:
        >>> halves = SRU(activation=None, kernel_initializer="zeros", bias_initializer="zeros")
        >>> halves(np.array([[[2.0], [4.0]]]))[0, :, 0]
        [1.000, 2.000]
        >>> SRU(activation=None, kernel_initializer="ones")(np.array([[[1.0], [0.0]]]))[0, :, 0]
        [0.46555, 0.06724]
        >>> back = SRU(activation=None, kernel_initializer="ones", go_backwards=True)
        >>> back(np.array([[[0.0], [1.0], [9.0]]]), mask=np.array([[True, True, False]]))[0, :, 0]
        [0.00000, 0.46555, 0.06724]

    References:
        Lei and Zhang, 2017, "Training RNNs as Fast as CNNs", arXiv:1709.02755v1.
    """

    _has_plain_kernels = True
    return_sequences, return_state, stateful = True, False, False  # `Bidirectional` asks.

    def __init__(
        self,
        units: int | None = None,
        *,
        activation: Any = "tanh",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        go_backwards: bool = False,
        zero_output_for_mask: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            activation,
            use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            **kwargs,
        )
        self.units = None if units is None else whole_number("units", units, minimum=1)
        self.go_backwards = boolean("go_backwards", go_backwards)
        self.zero_output_for_mask = boolean("zero_output_for_mask", zero_output_for_mask)
        self.supports_masking = True
        self._built_shape: Shape | None = None

    def build(self, input_shape: Shape) -> None:
        output_shape: Any = self.compute_output_shape(input_shape)
        depth, units = input_shape[-1], output_shape[-1]
        self._add_weights((depth, (3 if units == depth else 4) * units), output_shape)
        self.input_spec = keras.InputSpec(ndim=3, axes={-1: depth})
        self._built_shape = tuple(input_shape)

    def call(self, inputs: Any, mask: Any = None, *, initial_state: Any = None) -> Any:
        ragged.refuse(inputs)
        x, mask = ops.cast(inputs, self.compute_dtype), mask_of(inputs, mask)
        start = None if initial_state is None else self._first_cell(initial_state, x)
        if self.go_backwards:
            mask = None if mask is None else checked_mask(mask, x)
            x, mask = ops.flip(x, 1), self.compute_mask(x, mask)
        return self._run(x, start, mask)[0]

    def _first_cell(self, initial_state: Any, x: Any) -> Any:
        cells, (batch, _, units) = (
            keras.tree.flatten(initial_state),
            self.compute_output_shape(shape_of(x)),
        )
        shapes = [tuple(getattr(cell, "shape", ())) for cell in cells]
        if len(cells) != 1 or not can_be_equal((batch, units), shapes[0]):
            raise ValueError(
                f"`initial_state` must be one cell of shape {(batch, units)}, for `inputs` of "
                f"shape {shape_of(x)}. Received: initial_state of shapes {shapes}"
            )
        return ops.cast(cells[0], wide_dtype(x.dtype))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        is_reversed = self.go_backwards and previous_mask is not None
        return ops.flip(previous_mask, 1) if is_reversed else previous_mask

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> Any:
        """Returns the cell before the first step."""
        self._require_forwards()
        shape = sequence_shape(self, self._built_shape, step_shape)
        check_stepwise("activation", Template(self.activation), self.compute_output_shape(shape))
        sizes = [checked_batch_size(batch_size), self.compute_output_shape(shape)[-1]]
        return ops.zeros(sizes, wide_dtype(self.compute_dtype))

    def step(self, x: Any, state: Any, *, mask: Any = None) -> tuple[Any, Any]:
        """Returns the outputs for the next steps, `x`, and the cell after them."""
        self._require_forwards()
        x, mask = steps_and_mask(self, x, mask)
        batch, _, units = self.compute_output_shape(shape_of(x))
        cell = checked_state(state, x, [batch, units], wide_dtype(x.dtype))
        with autocast_to(self.compute_dtype):
            y, after = self._run(x, cell, mask)
        set_mask(y, mask)
        return y, with_checked_shape(after, cell.shape)

    def _require_forwards(self) -> None:
        if self.go_backwards:
            raise ValueError(
                "Decoding goes forwards. Call the layer on the whole sequence instead. "
                "Received: go_backwards=True"
            )

    def _run(self, x: Any, start: Any, mask: Any) -> tuple[Any, Any]:
        shape: Any = self.compute_output_shape(shape_of(x))
        x, wide = zeroed(x, mask), wide_dtype(x.dtype)
        gates = ops.cast(self._biased(x @ as_tensor(self.kernel)), wide)
        candidate, forget, reset, *projected = ops.split(gates, gates.shape[-1] // shape[-1], -1)
        decay, drive = ops.sigmoid(forget), ops.sigmoid(-forget) * candidate
        if mask is not None:
            real = checked_mask(mask, x)[..., None]
            decay, drive = ops.where(real, decay, 1), ops.where(real, drive, 0)
        if start is not None:
            drive = ops.concatenate([drive[:, :1] + decay[:, :1] * start[:, None], drive[:, 1:]], 1)
        cells = with_shape(accumulated(decay, drive), shape)
        highway = projected[0] if projected else ops.cast(x, wide)
        active = ops.cast(self.activation(cells), wide)
        y = ops.sigmoid(reset) * active + ops.sigmoid(-reset) * highway
        if self.zero_output_for_mask:
            y = zeroed(y, mask)
        return ops.cast(y, x.dtype), cells[:, -1]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) != 3 or not isinstance(input_shape[2], int) or 0 in input_shape[1:]:
            raise ValueError(
                "`inputs` must be `[batch, time, depth]`, with a known depth and one or more "
                f"steps. Received: inputs of shape {input_shape}"
            )
        return (*input_shape[:2], self.units or input_shape[2])

    def get_config(self) -> dict[str, Any]:
        names = ("units", "go_backwards", "zero_output_for_mask")
        return super().get_config() | {name: getattr(self, name) for name in names}


@specialized("recurrence")
def accumulated(decay: Any, drive: Any, reverse: bool = False) -> Any:
    """Returns `c[t] = decay[t] * c[t - 1] + drive[t]` along axis 1, from zeros."""
    steps = tuple(ops.transpose(x, [1, 0, 2]) for x in (decay, drive))
    start = ops.zeros_like(steps[0][0])
    cells = backend.loops.scan(
        lambda cell, step: step[0] * cell + step[1], start, steps, reverse=reverse
    )
    return ops.transpose(cells, [1, 0, 2])
