"""Dropout of a layer's weights."""

from collections.abc import Sequence
from typing import Any

import keras

from layers_lib._core import noise
from layers_lib._core.kernel_wrapper import KernelWrapper
from layers_lib._core.kernels import Kernel
from layers_lib._core.seeds import seed_generator


@keras.saving.register_keras_serializable(package="layers_lib")
class DropConnect(KernelWrapper):
    """Sets random entries of a layer's kernels to zero in training.

    Each entry is dropped with probability `rate`, and the others are divided by `1 - rate`. One
    draw serves the whole batch and every step of a sequence. It is fresh at each call and on each
    replica. At inference the kernels are used as they are. The weights are those of `layer`.

    Args:
        layer: A layer that `WeightNorm` takes. Its dtype policy is the wrapper's.
        rate: The probability of dropping.
        kernels: The names of the kernels to drop from, or `None` for all. AWD-LSTM uses
            `["recurrent_kernel"]`.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `Float[batch time channels]`, or whatever else `layer` takes. Other keywords are
            passed on.
        mask: `Bool[batch time]`. Passed to `layer`.
        training: Whether to drop. Passed to `layer`.

    Returns:
        `Float[batch time filters]`, or whatever else `layer` returns.

    Methods:
        fold: `fold()` returns a plain copy of `layer`, for inference.
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding, as in `Conv`.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, through the `step` of `layer`.

    Raises:
        TypeError: If `layer` is none of those.
        ValueError: If it is given another `dtype` than the wrapped layer's.
        ValueError: If `layer` is quantized to integers or has LoRA. Do either after `fold`.
        ValueError: If `rate` is not at least 0 and below 1, or `seed` is not a whole number.
        ValueError: If `kernels` is not a list of names of the layer's kernels.
        ValueError: In decoding, if `layer` has no `step`.

    Examples:
        >>> layer = DropConnect(Conv(50, 1, kernel_initializer="ones"), 0.5, seed=0)
        >>> np.unique(keras.ops.convert_to_numpy(layer(np.ones((1, 1, 1)), training=True)))
        [0.000, 2.000]
        >>> np.unique(keras.ops.convert_to_numpy(layer(np.ones((1, 1, 1)))))
        [1.000]

    References:
        Wan, Zeiler, Zhang, LeCun and Fergus, 2013, "Regularization of Neural Networks using
        DropConnect", ICML. Merity, Keskar and Socher, 2017, "Regularizing and Optimizing LSTM
        Language Models", arXiv:1708.02182.
    """

    def __init__(
        self,
        layer: Any,
        rate: float,
        *,
        kernels: Sequence[str] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(layer, **kwargs)
        self.rate = noise.checked_rate(rate, rescaled=True)
        if kernels is not None and not (isinstance(kernels, list | tuple) and kernels):
            raise ValueError(
                "`kernels` must be None or a list of names, as in `['recurrent_kernel']`. "
                f"Received: kernels={kernels!r}"
            )
        self.kernels = None if kernels is None else tuple(kernels)
        self.seed = noise.checked_seed(seed)
        self.seed_generator = seed_generator(self.seed)

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        names = sorted({kernel.name for kernel in self._kernels()})
        if any(name not in names for name in self.kernels or ()):
            raise ValueError(f"`kernels` must be among {names}. Received: kernels={self.kernels}")

    def rewritten(self, kernel: Kernel, value: Any, training: bool) -> Any:
        if not training or self.rate == 0 or (self.kernels and kernel.name not in self.kernels):
            return value
        dropped = noise.coins(value.shape, self.rate, self.seed_generator)
        return noise.rescaled(noise.without(value, dropped), self.rate)

    def get_config(self) -> dict[str, Any]:
        own = {"rate": self.rate, "kernels": self.kernels, "seed": self.seed}
        return super().get_config() | own
