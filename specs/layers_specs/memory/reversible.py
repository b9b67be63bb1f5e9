"""The spec of the reversible stack."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Kit, Result, Shape, Weight, Weights, choice, spec
from layers_specs.convolution._shared import Decoder
from layers_specs.memory._shared import BLOCKS, LAWS


def _on_growing_blocks(**options: Any) -> Callable[..., None]:
    """Holds a stack to the formula, on blocks that multiply their inputs by up to 5."""

    def trigger(ReversibleStack: Any, kit: Kit) -> None:
        normal = kit.initializers.RandomNormal
        dense = [
            kit.layers.Dense(8, "relu", kernel_initializer=normal(0.1, 0.4, seed=seed))
            for seed in range(24)
        ]
        for layer in dense:
            layer.build((32, 8))
        blocks = list(zip(dense[::2], dense[1::2], strict=True))
        x = normal(0.0, 1.0, seed=0)((32, 16))

        def plain() -> Any:
            x1, x2 = kit.ops.split(x, 2, axis=-1)
            for f, g in blocks:
                x1 = x1 + f(x2)
                x2 = x2 + g(x1)
            return kit.ops.concatenate([x1, x2], axis=-1)

        found = kit.gradient(lambda: ReversibleStack(blocks, **options)(x), dense[1].kernel)
        due = kit.gradient(plain, dense[1].kernel)
        error = kit.ops.norm(found - due) / kit.ops.norm(due)
        assert error < 1e-3, "The gradient is not the formula's."

    return trigger


@spec(
    cases={
        # Without a bias in the first `f`, tiny inputs drown in a second block, and are refused.
        "blocks": st.lists(st.tuples(BLOCKS, BLOCKS), min_size=1, max_size=2).filter(
            lambda blocks: len(blocks) == 1 or blocks[0][0].center
        ),
        "channels": choice(4, 2, 6),
        "store_every": choice(None, 1, 2),
    },
    laws=LAWS
    | {
        "Up to the rounding": ("losses", "inherited_training", "python_state"),
        "Only the inputs and the last outputs": "keeps_no_activations",
    },
    probes=lambda block: {"blocks": [(block(), block()) for _ in range(2)]},
    raises={
        "not a list of pairs": [
            lambda ReversibleStack: ReversibleStack([]),
            lambda ReversibleStack, LayerNorm: ReversibleStack([LayerNorm()]),
        ],
        "an odd number": {"channels": 3},
        "not a positive whole number": {"store_every": choice(0, 1.5)},
        "cannot be recovered": _on_growing_blocks(store_every=12),
        "changes the shape": lambda ReversibleStack, LayerNorm, kit: ReversibleStack(
            [(kit.layers.Dense(1), LayerNorm())]
        )(np.ones((2, 4))),
    },
    accepts={"every fourth block": _on_growing_blocks()},
)
class ReversibleStack(Decoder):
    """Applies reversible residual blocks, whose inputs it recovers instead of keeping them.

    The channels are split into halves `x1` and `x2`, and each block `(f, g)` computes

    `y1 = x1 + f(x2)`, `y2 = x2 + g(y1)`.

    Only the inputs and the last outputs are kept. In the backward pass each `g` and `f` runs again,
    with the noise of its first run, to recover its inputs by subtraction. Up to the rounding of
    that subtraction, the stack gives the same values and the same gradients as the formula, within
    the limits of `recompute_grad`. State is updated once.

    Activations that grow from block to block drown the earlier ones in rounding. So the stack also
    keeps the inputs of every fourth block whose `f` or `g` holds no normalization layer, which it
    knows by `Norm` in the name of its class. With normalized blocks, memory does not grow with
    their number. Each backward pass compares what it recovered with what it kept.

    One rounding can send a position to another expert. So it always keeps the inputs and outputs of
    a block that holds a layer with `Expert`, `MoE` or `Moe` in the name of its class.

    The halves are held in at least float32 under every policy, since 16-bit sums cannot be undone.
    Even so, a recovered input can round to a neighbouring 16-bit number, so under a 16-bit policy
    the gradient's error is of the order of that policy's own rounding, and grows with depth.

    Args:
        blocks: `(f, g)` pairs of Keras layers, each of which keeps the shape of a half. A layer
            given several times stays one layer in every copy of the stack.
        store_every: Keeps the inputs of one block in this many, normalized or not, in place of the
            rule above. With 1, nothing is recovered by subtraction.

    Call arguments:
        inputs: `Float[batch *positions channels]`. Other keywords go on as in `RecomputeStack`.
        mask: `Bool[batch *positions]`. Given to every layer, and passed on.
        training: Passed to the layers.

    Returns:
        `Float[batch *positions channels]`: `y1` then `y2`, in the stack's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding along axis 1, as in `Conv`. The state is a tuple with each layer's.
        step: `step(x, state, *, mask=None, **call_keywords)` returns `(y, state)`, through each
            layer's `step`.

    Raises:
        TypeError: If `blocks` is not a list of pairs of layers.
        ValueError: If `inputs` has an odd number of channels, or an unknown one.
        ValueError: If a layer of `blocks` changes the shape of its input.
        ValueError: If `store_every` is not a positive whole number.
        InvalidArgumentError: If inputs of `blocks` cannot be recovered to within 3e-4 of their
            size, or ten roundings in 16 bits or TF32. Under XLA the gradients are NaN.

    Examples:
        >>> ReversibleStack([(LayerNorm(), LayerNorm())])(np.array([[5.0, 0.0, 1.0, 3.0]]))
        [[4.000, 1.000, 2.000, 2.000]]

    References:
        Gomez, Ren, Urtasun and Grosse, 2017, "The Reversible Residual Network: Backpropagation
        Without Storing Activations", arXiv:1707.04585.
    """

    blocks: Sequence[Sequence[Any]]
    _: dataclasses.KW_ONLY
    store_every: int | None = None

    def weights(self, input_shape: Shape) -> list[Weight]:
        half = (*input_shape[:-1], input_shape[-1] // 2)
        return [
            weight.under(f"{name}{index}")
            for index, pair in enumerate(self.blocks)
            for name, layer in zip("fg", pair, strict=True)
            for weight in layer.weights(half)
        ]

    def call(self, inputs: Array, weights: Weights, mask: Array | None, training: bool) -> Result:
        state: dict[str, Array] = {}

        def apply(layer: Any, name: str, half: Array) -> Any:
            result = layer.run(weights, under=name, inputs=half, mask=mask, training=training)
            state.update(result.state)
            return result.outputs

        x1, x2 = np.split(inputs, 2, axis=-1)
        for index, (f, g) in enumerate(self.blocks):
            x1 = x1 + apply(f, f"f{index}", x2)
            x2 = x2 + apply(g, f"g{index}", x1)
        return Result(np.concatenate([x1, x2], axis=-1), state=state)

    def compose(self, inputs: Any, ops: Any, **kwargs: Any) -> Any:
        x1, x2 = ops.split(inputs, 2, axis=-1)
        for f, g in self.blocks:
            x1 = x1 + f(x2, **kwargs)
            x2 = x2 + g(x1, **kwargs)
        return ops.concatenate([x1, x2], axis=-1)
