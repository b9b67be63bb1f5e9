"""The spec of a stack that plans its recomputation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from layers_specs import Array, Result, Shape, Weight, Weights, spec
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
            Any other keyword, such as `segments`, goes to each block that takes it, and a budget
            is planned without it. A `value` goes, with `value_mask` and `attention_mask`, to each
            attention but an `Attention` that is causal or rotary, which gets the rest.
        mask: `Bool[batch *positions]`. Goes from block to block.
        training: Passed to the blocks.

    Returns:
        `Float[batch *positions depth]`, or whatever else the last block returns.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding, as in `Conv`. The state is a tuple with each block's.
        step: `step(x, state, *, mask=None, **call_keywords)` returns `(y, state)`, through each
            block's `step`. Nothing is recomputed.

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
