"""ShakeDrop regularization."""

from typing import Any

import keras
from keras import ops

from layers_lib._backends import backend
from layers_lib._core import noise
from layers_lib._core.dtypes import dtype_of
from layers_lib._core.pair import PairMerge
from layers_lib._core.seeds import seed_generator, uniform


@keras.saving.register_keras_serializable(package="layers_lib")
class ShakeDrop(PairMerge):
    """Adds a residual branch to its shortcut, and now and then shakes it in both passes.

    In training, `y = shortcut + alpha * branch`, and `branch` gets `beta` times the gradient of
    `y`. An example's branch survives with probability `1 - rate`: `alpha` and `beta` are then 1.
    Otherwise `alpha` is uniform on [-1, 1] and `beta`, independently, on [0, 1], so the backward
    pass is not the derivative of the forward pass. The draws are fresh for each example, at each
    call and on each replica.

    At inference `y = shortcut + (1 - rate) * branch`, the expected value, with its own gradient.

    Args:
        rate: The probability of shaking. The paper raises it linearly with depth, to 0.5 in the
            last block.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `[Float[batch *positions depth], Float[batch *positions depth]]`. The shortcut, then
            the branch. They may be ragged, in the same rows, and then so are the outputs.
        mask: `[Bool[batch *positions], Bool[batch *positions]]`. An output is real where neither
            input is masked.
        training: Whether to shake.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `rate` is not from 0 to 1, or `seed` is not a whole number.
        ValueError: If `inputs` is not a list of two batches of one shape.

    Examples:
        >>> ShakeDrop(0.25)([np.array([[1.0]]), np.array([[2.0]])])
        [[2.500]]
        >>> shortcut, branch = np.full((50, 1), 1.0), np.full((50, 1), 2.0)
        >>> np.median(ShakeDrop(0.25, seed=0)([shortcut, branch], training=True))
        3.000

    References:
        Yamada, Iwamura, Akiba and Kise, 2018, "ShakeDrop Regularization for Deep Residual
        Learning", arXiv:1802.02375.
    """

    roles = "shortcut, branch"

    def __init__(self, rate: float, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = noise.checked_rate(rate, rescaled=False)
        self.seed = noise.checked_seed(seed)
        self.seed_generator = seed_generator(self.seed)

    def terms(self, first: Any, second: Any, training: bool) -> list[Any]:
        if not training:
            return [first, (1 - self.rate) * second]
        # One draw serves both passes: a backward pass that drew its own would upset recomputation.
        shape = [3, ops.shape(second)[0]] + [1] * (second.ndim - 1)
        gate, alpha, beta = ops.unstack(uniform(shape, self.seed_generator, dtype_of(second)), 3)
        shaken, one = gate < self.rate, ops.ones_like(gate)
        alpha, beta = ops.where(shaken, 2 * alpha - 1, one), ops.where(shaken, beta, one)
        return [first, backend.gradients.scaled(second, alpha, beta)]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate, "seed": self.seed}
