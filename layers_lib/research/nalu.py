"""The neural arithmetic logic unit."""

from typing import Any

import keras
from keras import ops

from layers_lib._core import ragged
from layers_lib._core.arguments import boolean, real_number, whole_number
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.options import serialized_options, weight_keywords, weight_options
from layers_lib._core.shapes import Shape

_LARGEST_EXPONENT = 40.0


@keras.saving.register_keras_serializable(package="layers_lib")
class NALU(keras.layers.Layer):
    """Learns to add, subtract, multiply and divide its inputs, in a way that extrapolates.

    With `A = tanh(sum_sign) * sigmoid(sum_size)`, which tends to -1, 0 or 1, and `M` made likewise
    of `product_sign` and `product_size`:

    `g = sigmoid(x @ gate_kernel)`

    `y = g * (x @ A) + (1 - g) * exp(min(log(abs(x) + epsilon) @ M, 40))`

    The cap on the exponent keeps outputs and gradients finite on zeros, which the layer may divide
    by. Products ignore their factors' signs. The paper ties `M` to `A`; here each has its own
    weights, as in Tensor2Tensor.

    The weights are `gate_kernel`, `sum_sign`, `sum_size`, `product_sign` and `product_size`, each
    `[depth, units]`.

    Args:
        units: The number of output channels.
        multiply: Without it, the layer is the paper's neural accumulator (NAC): `y = x @ A`, with
            only the two weights of `A`.
        epsilon: Keeps the logarithm of 0 finite.
        kernel_initializer: Gives each weight its first values, as in Keras.
        kernel_regularizer: A penalty on each weight, as in Keras.

    Call arguments:
        inputs: `Float[batch *positions depth]`. It may be ragged, and then so are the outputs.
        mask: `Bool[batch *positions]`. Passed on.

    Returns:
        `Float[batch *positions {units}]`, computed and returned in at least float32: products soon
        leave the range of float16.

    Raises:
        ValueError: If `units` is not a positive whole number.
        ValueError: If `epsilon` is not a number of at least 1e-37, near the least that float32 has.
        ValueError: If `multiply` is not a boolean.
        ValueError: If `inputs` does not end, after a batch axis, in a known number of channels.

    Examples:
        >>> NALU(1, multiply=False, kernel_initializer="ones")(np.array([[2.0, 3.0]]))
        [[2.784]]
        >>> NALU(1, kernel_initializer="zeros")(np.zeros((1, 2)))
        [[0.500]]

    References:
        Trask et al., 2018, "Neural Arithmetic Logic Units", arXiv:1808.00508.
    """

    def __init__(
        self,
        units: int,
        *,
        multiply: bool = True,
        epsilon: float = 1e-7,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.units = whole_number("units", units, minimum=1)
        self.multiply = boolean("multiply", multiply)
        self.epsilon = real_number("epsilon", epsilon, minimum=1e-37)
        self._weight_options = weight_options(
            False, kernel_initializer=kernel_initializer, kernel_regularizer=kernel_regularizer
        )
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 2 or not isinstance(input_shape[-1], int) or not input_shape[-1]:
            raise ValueError(
                "`inputs` must be one tensor with a batch axis first and a known number of "
                f"channels last. Received: inputs of shape {input_shape}"
            )
        options = {**self._weight_options, "kernel_constraint": None}

        def add(name: str) -> Any:
            shape, keywords = (input_shape[-1], self.units), weight_keywords("kernel", options)
            return self.add_weight(name=name, shape=shape, autocast=False, **keywords)

        if self.multiply:
            self.gate_kernel = add("gate_kernel")
        self.sum_sign, self.sum_size = add("sum_sign"), add("sum_size")
        if self.multiply:
            self.product_sign, self.product_size = add("product_sign"), add("product_size")
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})

    def call(self, inputs: Any) -> Any:
        x, _, restore = ragged.as_dense(inputs, axes=[-1], depth=self.sum_sign.shape[0])
        return restore(self._compute(ops.cast(x, wide_dtype(self.compute_dtype))))

    def _compute(self, x: Any) -> Any:
        sums = _accumulate(x, self.sum_sign, self.sum_size)
        if not self.multiply:
            return sums
        # At 0 the chain rule would multiply a slope of 0 by one that may have overflowed.
        magnitudes = ops.where(ops.equal(x, 0), ops.zeros((), x.dtype), ops.abs(x)) + self.epsilon
        exponents = _accumulate(ops.log(magnitudes), self.product_sign, self.product_size)
        products = ops.exp(ops.minimum(exponents, _LARGEST_EXPONENT))
        gate = x @ ops.cast(self.gate_kernel, x.dtype)
        # `1 - sigmoid` would lose the digits that scale a huge product.
        return ops.sigmoid(gate) * sums + ops.sigmoid(-gate) * products

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def compute_output_spec(self, inputs: Any) -> Any:
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, wide_dtype(self.compute_dtype))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "units": self.units,
            "multiply": self.multiply,
            "epsilon": self.epsilon,
            **serialized_options(self._weight_options),
        }


def _accumulate(x: Any, sign: Any, size: Any) -> Any:
    return x @ (ops.tanh(ops.cast(sign, x.dtype)) * ops.sigmoid(ops.cast(size, x.dtype)))
