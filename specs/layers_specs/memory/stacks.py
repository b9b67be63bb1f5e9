"""Specs of recomputation across many blocks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Kit, Layer, Result, Shape, Weight, Weights, choice, spec
from layers_specs.convolution._shared import Decoder
from layers_specs.memory._shared import BLOCKS, LAWS


@spec(
    cases={"blocks": st.lists(BLOCKS, min_size=1, max_size=4)},
    laws=LAWS
    | {
        "within the limits": ("losses", "logits", "inherited_training"),
        "to recompute": "keeps_no_activations",
    },
    probes=lambda block: {"blocks": [block() for _ in range(5)]},
    raises={
        "not a list of layers": [
            lambda RecomputeStack: RecomputeStack([]),
            lambda RecomputeStack: RecomputeStack([abs]),
        ],
        "not a positive whole number": [
            {"memory_budget": 0},
            {"memory_budget": 2**20, "budget_shape": (None, 4)},
            {"budget_shape": (2, 4)},
        ],
        "No plan fits": lambda RecomputeStack, LayerNorm: RecomputeStack(
            [LayerNorm()], memory_budget=1
        ).plan((2, 4)),
        "In decoding": lambda RecomputeStack, kit: RecomputeStack(
            [kit.layers.Dense(1)]
        ).initial_state(1),
    },
)
class RecomputeStack(Decoder):
    """Applies blocks in turn, and plans which of them to recompute.

    It gives the same values and the same gradients as the blocks alone, within the limits of
    `recompute_grad`. State is updated once. With no budget, `n` blocks form about `sqrt(n)`
    segments: a segment runs again in the backward pass, and then so does each block in it.

    With a budget, the stack measures each block once, by running it eagerly on zeros, and takes
    the plan with the fewest reruns whose estimated peak fits. The estimate covers activations and
    their gradients, and not weights, weights' gradients or the optimizer.
    `print(stack.plan(input_shape))` shows the plan and the estimate.

    Args:
        blocks: Keras layers. Each is called on the outputs of the one before. A layer given
            several times stays one layer in every copy of the stack.
        memory_budget: The most activation memory, in bytes, or `None`.
        budget_shape: The shape of the inputs to plan for, batch size included. By default each
            call's own, which must then be fully known; in `fit` it usually is not.

    Call arguments:
        inputs: `Float[batch *positions depth]`. With no budget, whatever the first block takes.
        mask: `Bool[batch *positions]`. Goes from block to block.
        training: Passed to the blocks.

    Returns:
        `Float[batch *positions depth]`, or whatever else the last block returns.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None)` starts decoding, as in
            `Conv`. The state is a tuple with each block's.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, through each block's `step`.
            Nothing is recomputed.

    Raises:
        TypeError: If `blocks` is not a list of layers.
        ValueError: If `memory_budget` or a size in `budget_shape` is not a positive whole number,
            or there is a shape and no budget.
        ValueError: No plan fits `memory_budget`. The message gives the least possible budget.
        ValueError: In decoding, if one of `blocks` lacks `initial_state` or `step`.

    Examples:
        >>> RecomputeStack([LayerNorm(), LayerNorm()])(np.array([[1.0, 3.0]]))
        [[-1.000, 1.000]]
        >>> sums = [Conv(1, 2, padding="causal", kernel_initializer="ones") for _ in range(2)]
        >>> stack = RecomputeStack(sums)
        >>> first, state = stack.step(np.ones((1, 1, 1)), stack.initial_state(1, step_shape=[1]))
        >>> stack.step(np.zeros((1, 3, 1)), state)[0][0, :, 0]
        [2.000, 1.000, 0.000]

    References:
        Chen, Xu, Zhang and Guestrin, 2016, "Training Deep Nets with Sublinear Memory Cost",
        arXiv:1604.06174.
    """

    blocks: Sequence[Any]
    _: dataclasses.KW_ONLY
    memory_budget: int | None = None
    budget_shape: Sequence[int] | None = None

    def weights(self, input_shape: Shape) -> list[Weight]:
        numbered = enumerate(self.blocks)
        return [w.under(f"block{i}") for i, block in numbered for w in block.weights(input_shape)]

    def call(self, inputs: Array, weights: Weights, mask: Array | None, training: bool) -> Result:
        state: dict[str, Array] = {}
        for index, block in enumerate(self.blocks):
            result = block.run(
                weights, under=f"block{index}", inputs=inputs, mask=mask, training=training
            )
            inputs, mask = result.outputs, result.mask
            state.update(result.state)
        return Result(inputs, state=state, mask=mask)

    def compose(self, inputs: Any, ops: Any, **kwargs: Any) -> Any:
        for block in self.blocks:
            inputs = block(inputs, **kwargs)
        return inputs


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
class ReversibleStack(Layer):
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

    The halves are held in at least float32 under every policy, since 16-bit sums cannot be undone.
    Even so, a recovered input can round to a neighbouring 16-bit number, so under a 16-bit policy
    the gradient's error is of the order of that policy's own rounding, and grows with depth.

    Args:
        blocks: `(f, g)` pairs of Keras layers, each of which keeps the shape of a half. A layer
            given several times stays one layer in every copy of the stack.
        store_every: Keeps the inputs of one block in this many, normalized or not, in place of the
            rule above. With 1, nothing is recovered by subtraction.

    Call arguments:
        inputs: `Float[batch *positions channels]`.
        mask: `Bool[batch *positions]`. Given to every layer, and passed on.
        training: Passed to the layers.

    Returns:
        `Float[batch *positions channels]`: `y1` then `y2`, in the stack's compute dtype.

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


@spec(
    utility=True,
    raises={
        "neither functional nor": [
            lambda recompute_model, kit: recompute_model(kit.layers.Dense(2)),
            lambda recompute_model, kit: recompute_model(kit.sequential(kit.layers.Dense(2))),
        ]
    },
)
def recompute_model(model: Any) -> Any:
    """Returns a model that shares the layers of `model` and recomputes between its cut points.

    The graph is cut where few values cross, such as between residual blocks, so as to minimize
    what is kept plus what the largest segment needs. A large nested model is cut in its turn.
    Each segment runs once more in the backward pass, as in `recompute_grad` and within its limits.

    The result is a functional model with the same layers, weights, inputs and outputs, so training
    it trains `model`, and weight files fit both. It saves and loads, and is not yet compiled.

    Args:
        model: A functional model, or a Sequential one that is built.

    Returns:
        A `keras.Model`.

    Raises:
        TypeError: If `model` is neither functional nor a built Sequential, or has its own `call`,
            training step or weights beyond those of its graph.

    Examples:
        >>> dense = keras.layers.Dense(1, kernel_initializer="ones")
        >>> recompute_model(keras.Sequential([keras.Input((2,)), dense]))(np.array([[1.0, 2.0]]))
        [[3.000]]
    """
    return model
