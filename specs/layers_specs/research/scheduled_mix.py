"""The spec of scheduled mixing."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np

from layers_specs import Array, Layer, Probe, Result, Shape, Weight, Weights, choice, spec
from layers_specs.regularization.dropout import Noise, first_shared, shared_shape
from layers_specs.regularization.shake_drop import not_a_pair


@spec(
    cases={
        "blend": choice(False, True),
        # A distribution is judged over hundreds of calls, in which the share must hardly move.
        "steps": lambda blend: choice(4, 1, 10.0) if blend else 10**7,
        "start": choice(0.25, 0.0, 0.75),
        "end": choice(1.0, 0.5, 0),
        "curve": choice("linear", "exponential", "sigmoid", "Linear"),
        "shared_axes": choice((), -1, (0, 1)),
        "seed": choice(None, 7, 0.0),
    },
    raises={
        "`steps` is not": [{"steps": 0}, {"steps": 2.5}, {"steps": 2**24 + 1}],
        "`start` or `end`": [{"start": -0.1}, {"end": 1.5}],
        "`curve` is unknown": [{"curve": "cosine"}, {"blend": "no"}, {"seed": 0.5}],
        "`shared_axes` holds": [{"shared_axes": 0.5}, {"shared_axes": 4}],
        "`inputs` is not": not_a_pair(10),
    },
)
class ScheduledMix(Layer):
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

    steps: int
    _: KW_ONLY
    start: float = 0.0
    end: float = 1.0
    curve: str = "linear"
    blend: bool = False
    shared_axes: int | Sequence[int] = ()
    seed: int | None = None

    def weights(self, input_shape: list[Shape]) -> list[Weight]:
        return [Weight("iterations", (), "zeros", trainable=False, positive=True)]

    def _share(self, weights: Weights) -> float:
        t = min(float(weights["iterations"]) / self.steps, 1)
        f = {
            "linear": t,
            "exponential": (100**t - 1) / 99,
            "sigmoid": (1 / (1 + 99 ** (1 - 2 * t)) - 0.01) / 0.98,
        }
        return self.start + (self.end - self.start) * f[self.curve.lower()]

    def draw_noise(
        self, rng: np.random.Generator, input_shape: list[Shape], weights: Weights
    ) -> Noise:
        shape = shared_shape(input_shape[0], self.shared_axes)
        return {} if self.blend else {"is_new": rng.random(shape) < self._share(weights)}

    def recover_noise(self, probe: Probe, inputs: list[Array]) -> Noise:
        outputs, _ = probe([np.zeros_like(inputs[0]), np.ones_like(inputs[1])])
        return {} if self.blend else {"is_new": first_shared(outputs != 0, self.shared_axes)}

    def call(
        self, inputs: list[Array], weights: Weights, mask: list[Array] | None, noise: Noise | None
    ) -> Result:
        old, new = inputs
        real = None if mask is None else np.all(mask, 0)
        if noise is None:
            return Result((1 - self.end) * old + self.end * new, mask=real)
        p = self._share(weights) if self.blend else noise["is_new"]
        counted = {"iterations": weights["iterations"] + 1}
        return Result((1 - p) * old + p * new, mask=real, state=counted)
