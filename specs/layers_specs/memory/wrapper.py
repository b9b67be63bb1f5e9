"""The spec of recomputing a layer."""

from collections.abc import Sequence
from typing import Any

from layers_specs import Array, Layer, Result, Shape, Weight, Weights, spec
from layers_specs._declare.kit import Situations
from layers_specs.memory._shared import BLOCKS, LAWS


@spec(
    cases={"layer": BLOCKS},
    laws=LAWS
    | {
        "as in `recompute_grad`": (
            *("losses", "closures", "sparse_gradients", "weight_updates", "second_order"),
            *("unbuilt", "inherited_training", "mixed_precision", "replicas", "nesting", "logits"),
        ),
        "without keeping its activations": "keeps_no_activations",
        "takes the layer's place": "stands_in",
        "Every call argument": ("any_arguments", "masks"),
    },
    probes=lambda block: {"layer": block()},
    raises={
        "not a Keras layer": lambda Recompute: Recompute(abs),
        "cannot run twice": Situations("a layer that cannot run twice"),
        "is given to the wrapper": [
            lambda Recompute, LayerNorm: Recompute(LayerNorm(), activity_regularizer="l2"),
            lambda Recompute, LayerNorm: Recompute(LayerNorm(), dtype="float64"),
        ],
    },
)
class Recompute(Layer):
    """Runs a layer without keeping its activations for the backward pass.

    The layer runs again when its gradient is needed, as in `recompute_grad` and within its
    limits. It gives the same values and the same gradients as the layer alone. State is updated
    once. Every call argument goes to the layer, and its outputs and their masks come back.

    The wrapper takes the layer's place, name and public attributes, and `.layer` is the layer
    itself. Weights move both ways between a wrapped and an unwrapped model, through `set_weights`
    and `.weights.h5` files. Setting an attribute sets the layer's. To use the layer twice in one
    model, share the wrapper or give it a `name` of its own. Only a shared wrapper stays tied in a
    clone.

    Args:
        layer: Any Keras layer or model.

    Call arguments:
        inputs: `Float[batch *positions depth]`. Or whatever else `layer` takes.
        mask: `Bool[batch *positions]`. Treated as `layer` treats it.
        training: Passed to `layer`.

    Returns:
        `Float[batch *positions depth]`, or whatever else `layer` returns.

    Raises:
        TypeError: If `layer` is not a Keras layer.
        ValueError: If `layer` does what cannot run twice, as `recompute_grad` defines it.
        ValueError: If an `activity_regularizer` or a `dtype` is given to the wrapper and not to
            `layer`.

    Examples:
        >>> Recompute(LayerNorm())(np.array([[1.0, 3.0]]))
        [[-1.000, 1.000]]
        >>> norm = LayerNorm()
        >>> Recompute(norm).layer is norm
        True
    """

    layer: Any

    def weights(self, input_shape: Shape) -> Sequence[Weight]:
        return [weight.under("layer") for weight in self.layer.weights(input_shape)]

    def call(self, inputs: Array, weights: Weights, mask: Array | None, training: bool) -> Result:
        return self.layer.run(weights, under="layer", inputs=inputs, mask=mask, training=training)

    def compose(self, inputs: Any, ops: Any, **kwargs: Any) -> Any:
        return self.layer(inputs, **kwargs)
