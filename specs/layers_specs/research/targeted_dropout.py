"""The spec of targeted dropout."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Probe, Result, Shape, Weight, Weights, choice, spec
from layers_specs._kernels import SHOWING_CASES, inner_weights, refusals, run_with, shown_kernel
from layers_specs.convolution._shared import Decoder
from layers_specs.regularization.dropout import Noise


@spec(
    cases={
        **SHOWING_CASES,
        "rate": choice(0.5, 0.75, 0),
        "share": choice(0.5, 1, 0.7),
        "target": choice("weights", "units", "Units"),
        "prune": choice(True, False),
        "seed": choice(None, 7, 0.0),
    },
    raises={
        **refusals(0.5),
        "`rate` is not": [{"rate": -0.1}, {"rate": 1}, {"share": 1.5}, {"seed": 0.5}],
        "`target` is unknown": [{"target": "rows"}, {"prune": "no"}],
    },
    takes_mask=lambda training: not training,  # A mask would hide the taps from the probe.
    causal=True,
)
class TargetedDropout(Decoder):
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

    layer: Any
    rate: float
    _: KW_ONLY
    share: float = 0.5
    target: str = "weights"
    prune: bool = True
    seed: int | None = None

    def weights(self, input_shape: Shape) -> list[Weight]:
        return inner_weights(self.layer, input_shape)

    def _smallest(self, kernel: Array, part: float = 1.0) -> Array:
        """Marks that `part` of the candidates which is smallest."""
        columns = kernel.reshape(-1, kernel.shape[-1])
        marked = np.zeros(columns.shape, bool)

        def first(sizes: Array) -> Array:
            return np.argsort(sizes, kind="stable")[: round(part * round(self.share * len(sizes)))]

        if self.target.lower() == "units":
            marked[:, first(np.linalg.norm(columns, axis=0))] = True
        else:
            for unit, column in enumerate(columns.T):
                marked[first(abs(column)), unit] = True
        return marked.reshape(kernel.shape)

    def draw_noise(self, rng: np.random.Generator, input_shape: Shape, weights: Weights) -> Noise:
        kernel = weights["layer/kernel"]
        return {"kept": (rng.random(kernel.shape) >= self.rate) | ~self._smallest(kernel)}

    def recover_noise(self, probe: Probe, inputs: Array) -> Noise:
        return {"kept": shown_kernel(probe, inputs, self.layer.kernel_size)}

    def call(
        self, inputs: Array, weights: Weights, mask: Array | None, noise: Noise | None
    ) -> Result:
        kernel = weights["layer/kernel"]
        if noise is not None:
            kernel = kernel * np.where(self._smallest(kernel), noise["kept"] / (1 - self.rate), 1)
        elif self.prune:
            kernel = np.where(self._smallest(kernel, self.rate), 0, kernel)
        return run_with(self.layer, weights, {"kernel": kernel}, inputs, mask)
