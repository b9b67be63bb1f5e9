"""What the specs of the layers that rewrite another layer's kernels have in common."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from layers_specs import Array, Kit, Probe, Result, Shape, Weight, Weights, choice
from layers_specs.convolution.conv import Conv


def inner_weights(layer: Any, input_shape: Shape) -> list[Weight]:
    return [weight.under("layer") for weight in layer.weights(input_shape)]


def run_with(
    layer: Any, weights: Weights, kernels: Mapping[str, Array], inputs: Array, mask: Array | None
) -> Result:
    """Runs `layer` with `kernels` in place of its own."""
    changed = {**weights, **{f"layer/{name}": kernel for name, kernel in kernels.items()}}
    result: Result = layer.run(changed, under="layer", inputs=inputs, mask=mask)
    return result


def refusals(*arguments: Any) -> dict[str, Any]:
    """The triggers that the wrappers share. `arguments` are those that follow the layer."""

    def wrap_changed(change: Callable[[Any], Any]) -> Callable[..., None]:
        def trigger(target: Any, kit: Kit) -> None:
            dense = kit.layers.Dense(2)
            dense.build((1, 2))
            change(dense)
            target(dense, *arguments)(np.ones((1, 2)))

        return trigger

    return {
        "`layer` is none of": [
            lambda target: target("dense", *arguments),
            lambda target, LayerNorm: target(LayerNorm(), *arguments),
            lambda target, kit: target(kit.layers.LSTMCell(1), *arguments),
        ],
        "another `dtype`": lambda target, Conv: target(Conv(1, 1), *arguments, dtype="float64"),
        "quantized to integers": [
            wrap_changed(lambda dense: dense.quantize("int8")),
            wrap_changed(lambda dense: dense.enable_lora(1)),
        ],
        "has no `step`": lambda target, kit: target(kit.layers.Dense(1), *arguments).initial_state(
            1
        ),
    }


# Of these, the last output reads every tap, so impulses show the whole kernel.
SHOWING_CASES = {
    "layer": choice(
        Conv(2, 2, padding="causal", use_bias=False),
        Conv(3, 1),
        Conv(1, 3, padding="causal"),
    ),
    "time": choice(3, 4),
    "channels": choice(2, 1),
}


def shown_kernel(probe: Probe, inputs: Array, taps: int) -> Array:
    """Returns which entries of the kernel of a convolution of `SHOWING_CASES` have any effect."""
    at_rest, _ = probe(np.zeros_like(inputs))
    shown = np.zeros((taps, inputs.shape[-1], at_rest.shape[-1]), bool)
    for channel in range(inputs.shape[-1]):
        impulse = np.zeros_like(inputs)
        impulse[0, 0, channel] = 1024
        shown[::-1, channel] = (probe(impulse)[0] != at_rest)[0, :taps]
    return shown
