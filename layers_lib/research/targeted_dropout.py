"""Dropout of a layer's smallest weights or units."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._core import noise
from layers_lib._core.arguments import boolean, option, real_number
from layers_lib._core.kernel_wrapper import KernelWrapper
from layers_lib._core.kernels import Kernel
from layers_lib._core.seeds import seed_generator
from layers_lib._core.tensors import constant


@keras.saving.register_keras_serializable(package="layers_lib")
class TargetedDropout(KernelWrapper):
    """Drops from the smallest part of a layer's kernels, so that it can be pruned after training.

    The candidates are the `count = round(share * size)` smallest: of each unit's entries by their
    magnitude, or of the units by their norm. Of equal ones, the earlier is the smaller. In training
    each entry of a candidate is dropped with probability `rate`, or else divided by `1 - rate`. The
    draw is fresh at each call and on each replica. The entries that a `MaskedConv` hides do not
    count. The weights are those of `layer`.

    Args:
        layer: A layer that `WeightNorm` takes. Its dtype policy is the wrapper's.
        rate: The probability of dropping.
        share: The share of candidates, from 0 to 1.
        target: `"weights"` or `"units"`.
        prune: Whether inference sets the `round(rate * count)` smallest to zero.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `Float[batch time channels]`, or whatever else `layer` takes. Other keywords are
            passed on.
        mask: `Bool[batch time]`. Passed to `layer`.
        training: Whether to drop. Passed to `layer`.

    Returns:
        `Float[batch time filters]`, or whatever else `layer` returns.

    Methods:
        fold: `fold()` returns a plain copy of `layer` that holds the kernels of inference.
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding, as in `Conv`.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, through the `step` of `layer`.

    Raises:
        TypeError: If `layer` is none of those.
        ValueError: If it is given another `dtype` than the wrapped layer's.
        ValueError: If `layer` is quantized to integers or has LoRA. Do either after `fold`.
        ValueError: If `rate` is not at least 0 and below 1, `share` is not from 0 to 1, or `seed`
            is not a whole number.
        ValueError: If `target` is unknown, or `prune` is not a boolean.
        ValueError: In decoding, if `layer` has no `step`.

    Examples:
        >>> x = np.array([[[1.0, 10.0, 100.0, 1000.0]]])
        >>> TargetedDropout(Conv(1, 1, kernel_initializer="ones"), 0.5)(x)
        [[[1110.0]]]
        >>> TargetedDropout(Conv(4, 1, kernel_initializer="ones"), 0.5, share=1, target="units")(x)
        [[[0.0, 0.0, 1111.0, 1111.0]]]

    References:
        Gomez et al., 2019, "Learning Sparse Networks Using Targeted Dropout", arXiv:1905.13678.
    """

    def __init__(
        self,
        layer: Any,
        rate: float,
        *,
        share: float = 0.5,
        target: str = "weights",
        prune: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(layer, **kwargs)
        self.rate = noise.checked_rate(rate, rescaled=True)
        self.share = real_number("share", share, minimum=0, maximum=1)
        self.target = option("target", target, ("weights", "units"))
        self.prune = boolean("prune", prune)
        self.seed = noise.checked_seed(seed)
        self.seed_generator = seed_generator(self.seed)

    def rewritten(self, kernel: Kernel, value: Any, training: bool) -> Any:
        if self.rate == 0 or not (training or self.prune):
            return value
        if not training:
            return noise.without(value, self._smallest(kernel, value, self.rate))
        dropped = noise.coins(value.shape, self.rate, self.seed_generator)
        noisy = noise.rescaled(noise.without(value, dropped), self.rate)
        return ops.where(self._smallest(kernel, value, 1.0), noisy, value)

    def _smallest(self, kernel: Kernel, value: Any, part: float) -> Any:
        """Marks that `part` of the candidates which is smallest."""
        value, units = ops.stop_gradient(value), math.prod(kernel.unit_shape)
        front = list(range(len(kernel.unit_axes)))
        by_unit = ops.moveaxis(value, kernel.unit_axes, front)
        rows = ops.reshape(by_unit, [units, -1])

        def marked(sizes: Any, count: Any) -> Any:
            ranks = ops.argsort(ops.argsort(sizes))
            return ranks < constant(
                np.round(part * np.round(self.share * count)).astype(np.int32), "int32"
            )

        if self.target == "units":
            return ops.reshape(marked(ops.sum(ops.square(rows), 1), units), kernel.unit_shape)
        used = np.moveaxis(np.broadcast_to(kernel.used, value.shape), kernel.unit_axes, front)
        used = used.reshape(units, -1)
        chosen = marked(ops.where(used, ops.abs(rows), math.inf), used.sum(1, keepdims=True))
        return ops.moveaxis(ops.reshape(chosen, by_unit.shape), front, kernel.unit_axes)

    def get_config(self) -> dict[str, Any]:
        names = ("rate", "share", "target", "prune", "seed")
        return super().get_config() | {name: getattr(self, name) for name in names}
