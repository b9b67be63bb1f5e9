"""A mix of two inputs whose shares follow a schedule."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from layers_lib._core import noise
from layers_lib._core.arguments import boolean, option, real_number, whole_number
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.pair import PairMerge
from layers_lib._core.seeds import seed_generator
from layers_lib._core.tensors import advance

_CURVES: dict[str, Callable[[Any], Any]] = {
    "linear": lambda t: t,
    "exponential": lambda t: ops.expm1(t * math.log(100)) / 99,
    "sigmoid": lambda t: (ops.sigmoid((2 * t - 1) * math.log(99)) - 0.01) / 0.98,
}


@keras.saving.register_keras_serializable(package="layers_lib")
class ScheduledMix(PairMerge):
    """Moves from one input to another as training goes on.

    In training, each element of `y` is that of `new` with probability `p`, and else that of `old`.
    The draws are fresh at each call and on each replica. The share is
    `p = start + (end - start) * f(t)`, with `t = min(iterations / steps, 1)`, where `f` rises from
    0 to 1 as `curve` says:

    - `"linear"`: `t`.
    - `"exponential"`: `(100**t - 1) / 99`.
    - `"sigmoid"`: `(sigmoid((2 * t - 1) * log(99)) - 0.01) / 0.98`.

    The one weight, `iterations`, counts the layer's calls in training. It is saved with the model,
    so a resumed run goes on where it stopped, and it may be assigned.

    At inference `y = (1 - end) * old + end * new`, however far training has come.

    Args:
        steps: The number of training calls after which the share is `end`.
        start: The share of `new` at the first call.
        end: Its final share.
        curve: `"linear"`, `"exponential"` or `"sigmoid"`.
        blend: Whether training gives the expected value, `(1 - p) * old + p * new`, with no draw.
        shared_axes: The axis or axes along which one draw is shared: -1 picks whole vectors.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `[Float[batch *positions depth], Float[batch *positions depth]]`. `old`, then `new`.
            They may be ragged, in the same rows, and then so are the outputs.
        mask: `[Bool[batch *positions], Bool[batch *positions]]`. An output is real where neither
            input is masked.
        training: Whether to follow the schedule, and advance it.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `steps` is not a whole number from 1 to `2**24`, up to which float32 counts.
        ValueError: If `start` or `end` is not from 0 to 1.
        ValueError: If `curve` is unknown, `blend` is not a boolean or `seed` is not a whole number.
        ValueError: If `shared_axes` holds anything but axes of the inputs.
        ValueError: If `inputs` is not a list of two batches of one shape.

    Examples:
        >>> old, new = np.array([[0.0]]), np.array([[8.0]])
        >>> ScheduledMix(1000, start=0.25, blend=True)([old, new], training=True)
        [[2.000]]
        >>> ScheduledMix(1000)([old, new])
        [[8.000]]

    References:
        Bengio, Vinyals, Jaitly and Shazeer, 2015, "Scheduled Sampling for Sequence Prediction with
        Recurrent Neural Networks", arXiv:1506.03099. Vaswani et al., 2018, "Tensor2Tensor for
        Neural Machine Translation", arXiv:1803.07416.
    """

    roles = "old, new"

    def __init__(
        self,
        steps: int,
        *,
        start: float = 0.0,
        end: float = 1.0,
        curve: str = "linear",
        blend: bool = False,
        shared_axes: int | Sequence[int] = (),
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.steps = whole_number("steps", steps, minimum=1, maximum=2**24)
        self.start = real_number("start", start, minimum=0, maximum=1)
        self.end = real_number("end", end, minimum=0, maximum=1)
        self.curve = option("curve", curve, tuple(_CURVES))
        self.blend = boolean("blend", blend)
        self.shared_axes = noise.checked_axes(shared_axes)
        self.seed = noise.checked_seed(seed)
        self.seed_generator = seed_generator(self.seed)
        self.iterations = self.add_weight(
            name="iterations",
            shape=(),
            initializer="zeros",
            dtype=wide_dtype(self.variable_dtype),
            trainable=False,
            autocast=False,
        )

    def build(self, input_shape: Any) -> None:
        noise.require_axes(self.shared_axes, self.compute_output_shape(input_shape))

    def terms(self, first: Any, second: Any, training: bool) -> list[Any]:
        share = self._next_share() if training else self.end
        if self.blend or not training:
            return [(1 - share) * first, share * second]
        is_new = noise.coins(
            noise.shared_shape(first, self.shared_axes), share, self.seed_generator
        )
        # The reshape fails if `is_new` has broadcast a smaller input.
        picked = ops.reshape(noise.without(second, ~is_new), ops.shape(second))
        return [noise.without(first, is_new), picked]

    def _next_share(self) -> Any:
        done = advance(self.iterations)
        rising = _CURVES[self.curve](done / self.steps)
        # Rounding must not move the curve's ends: a share of 0 or 1 is a promise.
        f = ops.where(done >= self.steps, ops.ones_like(done), ops.where(done > 0, rising, 0))
        return (1 - f) * self.start + f * self.end

    def get_config(self) -> dict[str, Any]:
        names = ("steps", "start", "end", "curve", "blend", "shared_axes", "seed")
        return super().get_config() | {name: getattr(self, name) for name in names}
