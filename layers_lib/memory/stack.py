"""A stack of blocks that plans its own recomputation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
from keras import ops

from layers_lib._backends import backend
from layers_lib._backends.private_keras import sharing
from layers_lib._backends.private_keras.models import call_off_graph
from layers_lib._core.arguments import whole_number
from layers_lib._core.decoding import Stepper, shape_of_steps, step_shape_of
from layers_lib._core.keywords import BuiltWithKeywords, for_a_block, require_taken, taken_by
from layers_lib._core.masks import with_mask
from layers_lib._core.ragged import is_ragged
from layers_lib._core.replicas import shape_to_plan_for
from layers_lib._core.shapes import is_shape, shape_of
from layers_lib._core.tensors import as_tensor
from layers_lib._core.wrapping import require_decoder, unlinked
from layers_lib.memory import _plan
from layers_lib.memory._blocks import are_layers


def _called(block: Any, x: Any, **keywords: Any) -> Any:
    return block(x, **keywords)


def _in_turn(blocks: Sequence[Any], call: Callable[..., Any], x: Any, keywords: Any) -> Any:
    for block in blocks:
        x = call(block, x, **for_a_block(block, "call", keywords))
    return x


@keras.saving.register_keras_serializable(package="layers_lib")
class RecomputeStack(BuiltWithKeywords):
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

    def __init__(
        self,
        blocks: Sequence[keras.Layer],
        *,
        memory_budget: int | None = None,
        budget_shape: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        if not are_layers(blocks):
            raise TypeError(f"`blocks` must be a list of Keras layers. Received: blocks={blocks!r}")
        if memory_budget is not None:
            memory_budget = whole_number("memory_budget", memory_budget, minimum=1)
        if budget_shape is not None:
            if memory_budget is None or not is_shape(budget_shape):
                raise ValueError(
                    "`budget_shape` must be a shape, and needs a `memory_budget`. Received: "
                    f"budget_shape={budget_shape!r}, memory_budget={memory_budget}"
                )
            budget_shape = tuple(whole_number("budget_shape", n, minimum=1) for n in budget_shape)
        super().__init__(autocast=False, **kwargs)  # Each block casts its own inputs.
        self.blocks = list(blocks)
        for block in blocks:
            sharing.keep_shared(block)
        self.memory_budget = memory_budget
        self.budget_shape = budget_shape
        self.supports_masking = True
        self._plan_for = functools.lru_cache(maxsize=64)(self._make_plan)
        if not kwargs.get("trainable", True):
            self.trainable = False  # Reaches the blocks, as the constructor's does not.

    def build(self, input_shape: Any) -> None:
        keywords = self._take_first_keywords()
        if not all(block.built for block in self.blocks):
            self._output_shape(input_shape, keywords)

    def plan(self, input_shape: Sequence[int] | None = None) -> _plan.Plan:
        """Returns the plan for inputs of this shape, by default `budget_shape`. Print it."""
        shape = self.budget_shape if input_shape is None else tuple(input_shape)
        if shape is None or None in shape:
            raise ValueError(
                f"`input_shape` must give every size. Received: input_shape={input_shape!r}"
            )
        if not self.built:
            self.build(shape)
        return self._plan_for(tuple(shape))

    def _make_plan(self, shape: tuple[int, ...]) -> _plan.Plan:
        footprints = _plan.measure(self.blocks, keras.KerasTensor(shape, self.compute_dtype))
        if self.memory_budget is None:
            segments = _plan.square_root_segments(len(self.blocks))
        elif self.budget_shape is None or shape == tuple(self.budget_shape):
            segments = _plan.cheapest_segments(footprints, self.memory_budget)
        else:
            segments = list(self.plan().segments)
        return _plan.evaluate(segments, footprints)

    def _segments(self, inputs: Any) -> Sequence[_plan.Segment]:
        if self.memory_budget is None:
            return _plan.square_root_segments(len(self.blocks))
        if not ops.is_tensor(inputs) or is_ragged(inputs):
            raise ValueError(f"`memory_budget` needs one dense input tensor. Received: {inputs!r}")
        if self.budget_shape is None and None in (shape_of(inputs) or [None]):
            raise ValueError(
                f"`memory_budget` cannot be applied to inputs of shape {shape_of(inputs)}. Pass "
                "`budget_shape`, the largest shape that the stack will see, batch size included."
            )
        return self.plan(self.budget_shape or shape_to_plan_for(shape_of(inputs))).segments

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None, **keywords: Any
    ) -> Any:
        require_taken(self, "call", keywords)
        x = inputs
        if mask is not None and not keras.tree.is_nested(inputs):
            x = with_mask(inputs, mask)
        if backend.recomputation.needs_no_gradient():
            return _in_turn(self.blocks, _called, x, keywords)
        recomputed = backend.recomputation.call_recomputed
        for segment in self._segments(inputs):
            blocks = self.blocks[segment.start : segment.stop]
            run = functools.partial(
                _in_turn, blocks, recomputed if segment.reruns == 2 else _called
            )
            x = recomputed(run, x, keywords) if segment.reruns else run(x, keywords)
        return x

    def _inner_layers(self) -> list[Any]:
        return self.blocks

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> tuple[Any, ...]:
        """Returns the state before the first step."""
        state = []
        for block in self.blocks:
            require_decoder("each of `blocks`", block)
            limit = taken_by(block, "initial_state", max_length=max_length)
            if step_shape is None:
                state.append(block.initial_state(batch_size, **limit))
            else:
                state.append(block.initial_state(batch_size, step_shape=step_shape, **limit))
                output_shape = block.compute_output_shape(shape_of_steps(block, step_shape))
                step_shape = step_shape_of(block, output_shape)
        return tuple(state)

    def step(
        self, x: Any, state: Any, *, mask: Any = None, **keywords: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        """Returns the outputs for the next steps, `x`, and the state after them."""
        require_taken(self, "step", keywords)
        x = x if mask is None else with_mask(as_tensor(x), as_tensor(mask))
        stepper = Stepper(state, len(self.blocks))
        for block in self.blocks:
            x = stepper(block, x, **for_a_block(block, "step", keywords))
        return x, stepper.after

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # The last block has attached the mask, if one is left.

    def compute_output_spec(
        self, inputs: Any, mask: Any = None, training: Any = None, **keywords: Any
    ) -> Any:
        require_taken(self, "call", keywords)
        return keras.tree.map_structure(
            unlinked, _in_turn(self.blocks, call_off_graph, inputs, keywords)
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self._output_shape(input_shape, {})

    def _output_shape(self, input_shape: Any, keywords: Any) -> Any:
        tensor = functools.partial(keras.KerasTensor, dtype=self.compute_dtype)
        outputs = self.compute_output_spec(
            keras.tree.map_shape_structure(tensor, input_shape), **keywords
        )
        return keras.tree.map_structure(lambda y: y.shape, outputs)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            **sharing.held_configs(blocks=self.blocks),
            "memory_budget": self.memory_budget,
            "budget_shape": self.budget_shape and tuple(self.budget_shape),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**sharing.held_layers(config, "blocks"))
