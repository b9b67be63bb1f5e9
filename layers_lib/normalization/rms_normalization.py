"""Root mean square normalization."""

from typing import Any

import keras

from layers_lib._core.arguments import boolean, real_number
from layers_lib._core.shapes import Shape
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib.normalization._axes import Axis, checked_axes, checked_axis, normalize, weight_shape
from layers_lib.normalization._standardize import scale_to_unit_power


@accepts_keras_tensors
def rms_norm(x: Any, gamma: Any = None, *, axis: Axis = -1, epsilon: float = 1e-6) -> Any:
    """Divides `x` by its root mean square along `axis`.

    `y = x / sqrt(mean(x ** 2) + epsilon) * gamma`

    All arithmetic is in at least float32. A mean square that overflows there gives NaN.

    Args:
        x: `Float[*dims]`. The values to normalize. It may be ragged, and then so are the outputs.
        gamma: `Float[*normalized]`. The scale: one entry for each position along `axis`, with
            the axes in ascending order. `None` means 1.
        axis: The axis or axes that share a mean square.
        epsilon: Added to the mean square.

    Returns:
        `Float[*dims]`, in the dtype of `x`.

    Raises:
        ValueError: If `epsilon` is negative or not finite.
        ValueError: If `axis` is empty, repeats an axis or names one that `x` does not have.
        ValueError: If `gamma` does not have the shape of the normalized axes.

    Examples:
        >>> rms_norm([3.0, 4.0], epsilon=0)
        [0.849, 1.131]
        >>> rms_norm([[2.0, -2.0]], gamma=[1.0, 3.0])
        [[1.000, -3.000]]

    References:
        Zhang and Sennrich, 2019, "Root Mean Square Layer Normalization", arXiv:1910.07467.
    """
    epsilon = real_number("epsilon", epsilon, minimum=0)
    return normalize(scale_to_unit_power, x, gamma, None, checked_axis(axis), epsilon)


@keras.saving.register_keras_serializable(package="layers_lib")
class RMSNorm(keras.layers.Layer):
    """Divides each example by its root mean square, then scales it.

    `y = x / sqrt(mean(x ** 2) + epsilon) * gamma`

    All arithmetic is in at least float32, from the inputs as they arrive. The one weight is
    `gamma` (ones).

    Args:
        axis: The axis or axes that share a mean square. Their sizes must be known.
        epsilon: Added to the mean square.
        scale: Whether to multiply by `gamma`.

    Call arguments:
        inputs: `Float[batch *positions depth]`. It may be ragged, and then so are the outputs.
        mask: `Bool[batch *positions]`. As in `LayerNorm`: masked positions stay out of the mean,
            and the mask is passed on.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `epsilon` is negative or not finite.
        ValueError: If `axis` is empty, repeats an axis or names one that the inputs do not have.
        ValueError: If `scale` is neither true nor false.
        ValueError: If `mask` does not match the leading axes of the inputs.

    Examples:
        >>> RMSNorm()(np.array([[3.0, 4.0]]))
        [[0.849, 1.131]]

    References:
        Zhang and Sennrich, 2019, "Root Mean Square Layer Normalization", arXiv:1910.07467.
    """

    def __init__(
        self, axis: Axis = -1, epsilon: float = 1e-6, scale: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.axis = checked_axis(axis)
        self.epsilon = real_number("epsilon", epsilon, minimum=0)
        self.scale = boolean("scale", scale)
        self.supports_masking = True
        self.autocast = False  # Large inputs would overflow 16 bits before they are scaled.

    def build(self, input_shape: Shape) -> None:
        shape = weight_shape(self.axis, input_shape, "scale=False" if self.scale else None)
        self.gamma = None
        if self.scale:
            self.gamma = self.add_weight(shape, "ones", name="gamma", autocast=False)

    def call(self, inputs: Any, mask: Any = None) -> Any:
        options = self.axis, self.epsilon, self.compute_dtype
        return normalize(scale_to_unit_power, inputs, self.gamma, None, *options, mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        checked_axes(self.axis, input_shape, getattr(self, "gamma", None), None)
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"axis": self.axis, "epsilon": self.epsilon, "scale": self.scale}
        return super().get_config() | own
