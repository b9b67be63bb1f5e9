"""Layer normalization."""

from collections.abc import Sequence
from typing import Any

import keras

from layers_lib._core.arguments import boolean, real_number
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib.normalization._axes import Axis, checked_axes, checked_axis, normalize, weight_shape
from layers_lib.normalization._standardize import standardize


@accepts_keras_tensors
def layer_norm(
    x: Any, gamma: Any = None, beta: Any = None, *, axis: Axis = -1, epsilon: float = 1e-6
) -> Any:
    """Normalizes `x` to zero mean and unit variance along `axis`.

    `y = (x - mean) / sqrt(variance + epsilon) * gamma + beta`

    The variance is the biased one. Statistics are computed in at least float32, and in float32
    the result is within 1e-3 at a mean of 1e6 and unit spread. A variance that overflows gives NaN.

    Args:
        x: `Float[*dims]`. The values to normalize. It may be ragged, and then so are the outputs.
        gamma: `Float[*normalized]`. The scale: one entry for each position along `axis`, with
            the axes in ascending order. `None` means 1.
        beta: `Float[*normalized]`. The offset. `None` means 0.
        axis: The axis or axes that share a mean and a variance.
        epsilon: Added to the variance. Keras's default is 1e-3.

    Returns:
        `Float[*dims]`, in the dtype of `x`.

    Raises:
        ValueError: If `epsilon` is negative or not finite.
        ValueError: If `axis` is empty, repeats an axis or names one that `x` does not have.
        ValueError: If `gamma` or `beta` does not have the shape of the normalized axes.
        InvalidArgumentError: If a normalized axis of unknown size turns out not to fit them.

    Examples:
        >>> layer_norm([[1.0, 3.0]])
        [[-1.000, 1.000]]
        >>> layer_norm([[1.0, 3.0]], gamma=[2.0, 2.0], beta=[0.0, 10.0])
        [[-2.000, 12.000]]
        >>> layer_norm(np.array([[1, 3], [2, 7]]), axis=0.0, epsilon=0)
        [[-1.000000, -1.000000], [1.000000, 1.000000]]
        >>> layer_norm([[1.0], [3.0]], axis=np.arange(2))
        [[-1.000], [1.000]]
        >>> np.isnan(layer_norm(np.array([[1e200, -1e200]])))
        [[True, True]]

    References:
        Ba, Kiros and Hinton, 2016, "Layer Normalization", arXiv:1607.06450.
    """
    axis = checked_axis(axis)
    epsilon = real_number("epsilon", epsilon, minimum=0)
    return normalize(standardize, x, gamma, beta, axis, epsilon)


@keras.saving.register_keras_serializable(package="layers_lib")
class LayerNorm(keras.layers.Layer):
    """Normalizes each example to zero mean and unit variance, then scales and shifts it.

    `y = (x - mean) / sqrt(variance + epsilon) * gamma + beta`

    Statistics are computed in at least float32, from the inputs as they arrive, and in float32
    the result is within 1e-3 at a mean of 1e6 and unit spread. The weights, `gamma` (ones) then
    `beta` (zeros), are interchangeable with those of `keras.layers.LayerNormalization`.

    Args:
        axis: The axis or axes that share a mean and a variance. Their sizes must be known.
        epsilon: Added to the variance. Keras's default is 1e-3.
        center: Whether to add `beta`.
        scale: Whether to multiply by `gamma`.

    Call arguments:
        inputs: `Float[batch *positions depth]`. It may be ragged, and then so are the outputs.
        mask: `Bool[batch *positions]`. Masked positions stay out of the statistics, and the mask is
            passed on. It describes the leading axes, so for channels-first inputs pass
            `mask[:, None]`. With Keras set to `channels_first`, a mask that could be of either
            layout is refused.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `epsilon` is negative or not finite.
        ValueError: If `axis` is empty, repeats an axis or names one that the inputs do not have.
        ValueError: If `center` or `scale` is neither true nor false.
        ValueError: If `mask` does not match the leading axes of the inputs.

    Examples:
        >>> LayerNorm()(np.array([[1.0, 3.0], [10.0, -10.0]]))
        [[-1.000, 1.000], [1.000, -1.000]]
        >>> LayerNorm(axis=1)(np.array([[[1.0], [3.0], [99.0]]]), mask=np.array([[1, 1, 0]]))[0, :2]
        [[-1.000], [1.000]]

    References:
        Ba, Kiros and Hinton, 2016, "Layer Normalization", arXiv:1607.06450.
    """

    def __init__(
        self,
        axis: Axis = -1,
        epsilon: float = 1e-6,
        center: bool = True,
        scale: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.axis = checked_axis(axis)
        self.epsilon = real_number("epsilon", epsilon, minimum=0)
        self.center = boolean("center", center)
        self.scale = boolean("scale", scale)
        self.supports_masking = True
        # Rounding to 16 bits first would lose the spread around a large mean, or overflow.
        self.autocast = False

    def build(self, input_shape: Sequence[int | None]) -> None:
        fix = "center=False, scale=False" if self.scale or self.center else None
        shape = weight_shape(self.axis, input_shape, fix)
        self.gamma = self._add_weight("gamma", shape, "ones") if self.scale else None
        self.beta = self._add_weight("beta", shape, "zeros") if self.center else None

    def _add_weight(self, name: str, shape: Sequence[int | None], initializer: str) -> Any:
        return self.add_weight(name=name, shape=shape, initializer=initializer, autocast=False)

    def call(self, inputs: Any, mask: Any = None) -> Any:
        dtype = self.compute_dtype
        return normalize(
            standardize, inputs, self.gamma, self.beta, self.axis, self.epsilon, dtype, mask
        )

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        checked_axes(self.axis, input_shape, *(getattr(self, w, None) for w in ("gamma", "beta")))
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "axis": self.axis,
            "epsilon": self.epsilon,
            "center": self.center,
            "scale": self.scale,
        }
