"""A stack that reconstructs each block's inputs from its outputs."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from layers_lib._backends import backend
from layers_lib._backends.private_keras import sharing
from layers_lib._backends.private_keras.attachments import set_mask
from layers_lib._backends.private_keras.models import call_off_graph, parts
from layers_lib._core import ragged
from layers_lib._core.arguments import whole_number
from layers_lib._core.decoding import Stepper
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.keywords import BuiltWithKeywords, for_a_block, require_taken, taken_by
from layers_lib._core.masks import alias, mask_of, with_mask
from layers_lib._core.shapes import can_be_equal, shape_of
from layers_lib._core.tensors import as_tensor
from layers_lib._core.wrapping import require_decoder
from layers_lib.memory._blocks import are_layers

_UNNORMALIZED_RUN = 4  # Blocks that may double their activations, and still be undone well.
# A gradient errs by about as much as the recovered inputs or, behind a ReLU, by up to the root of
# that. In 16 bits those are a few roundings off at best, and ten are allowed.
_TOLERANCES = {"float32": 3e-4, "float16": 1e-2, "bfloat16": 8e-2}


@keras.saving.register_keras_serializable(package="layers_lib")
class ReversibleStack(BuiltWithKeywords):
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

    def __init__(
        self,
        blocks: Sequence[Sequence[keras.Layer]],
        *,
        store_every: int | None = None,
        **kwargs: Any,
    ) -> None:
        listed = isinstance(blocks, Sequence) and len(blocks) > 0
        if not (listed and all(are_layers(pair) and len(pair) == 2 for pair in blocks)):
            raise TypeError(
                "`blocks` must be a list of `(f, g)` pairs of Keras layers. "
                f"Received: blocks={blocks!r}"
            )
        if store_every is not None:
            store_every = whole_number("store_every", store_every, minimum=1)
        super().__init__(autocast=False, **kwargs)
        self.store_every = store_every
        self.branches = [branch for pair in blocks for branch in pair]
        for branch in self.branches:
            sharing.keep_shared(branch)
        self.supports_masking = True
        if not kwargs.get("trainable", True):
            self.trainable = False  # Reaches the blocks, as the constructor's does not.

    def build(self, input_shape: Any) -> None:
        self._call_branches(input_shape, self._take_first_keywords())
        self._built_channels = input_shape[-1]

    def _call_branches(self, input_shape: Any, keywords: Any) -> None:
        """Builds the branches, or lets them refuse a shape that they were not built for."""
        channels = input_shape[-1] if len(input_shape) > 1 else None
        if not isinstance(channels, int) or channels % 2:
            raise ValueError(
                "`inputs` must be one tensor with a known, even number of channels, to be split "
                f"in two. Received: inputs of shape {input_shape}"
            )
        half = (*input_shape[:-1], channels // 2)
        for branch in self.branches:
            x = keras.KerasTensor(half, self.compute_dtype)
            output = call_off_graph(branch, x, **for_a_block(branch, "call", keywords))
            _check_shape(branch, half, output)

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None, **keywords: Any
    ) -> Any:
        ragged.refuse(inputs)
        require_taken(self, "call", keywords)
        # Sums of 16-bit floats cannot be undone, so the two halves stay in at least float32.
        x = ops.cast(inputs, wide_dtype(self.compute_dtype))
        steps = [self._step(b, mask, b, for_a_block(b, "call", keywords)) for b in self.branches]
        if backend.recomputation.needs_no_gradient():
            a, b = ops.split(x, 2, axis=-1)
            for step in steps:
                a, b = b, a + step(b)
            y = ops.concatenate([a, b], axis=-1)
        else:
            y, tolerance = x, _tolerance(self)
            for start, stop in itertools.pairwise(self._stored()):
                y = backend.recomputation.reversibly(steps[2 * start : 2 * stop], y, tolerance)
        return ops.cast(y, self.compute_dtype)

    def _inner_layers(self) -> list[Any]:
        return self.branches

    def _pairs(self) -> list[list[keras.Layer]]:
        return [list(pair) for pair in zip(self.branches[::2], self.branches[1::2], strict=True)]

    def _stored(self) -> list[int]:
        """Returns the blocks whose inputs are kept, and then the number of blocks."""
        pairs = self._pairs()
        if self.store_every is None:
            growing = [i for i, pair in enumerate(pairs) if not all(map(_is_normalized, pair))]
            stored = growing[_UNNORMALIZED_RUN::_UNNORMALIZED_RUN]
        else:
            stored = [*range(0, len(pairs), self.store_every)]
        routing = [i for i, pair in enumerate(pairs) if any(map(_routes, pair))]
        return sorted({0, *stored, *routing, *(i + 1 for i in routing), len(pairs)})

    def _step(self, branch: keras.Layer, mask: Any, call: Any, keywords: Any) -> Any:
        def step(half: Any) -> Any:
            x = alias(ops.cast(half, self.compute_dtype))
            set_mask(x, mask)
            y = call(x, **keywords)
            _check_shape(branch, shape_of(half), y)
            return ops.cast(y, half.dtype)

        return step

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> tuple[Any, ...]:
        """Returns the state before the first step."""
        if step_shape is not None and not self.built:
            self.build((None, None, *step_shape))
        half = {} if step_shape is None else {"step_shape": (*step_shape[:-1], step_shape[-1] // 2)}
        for branch in self.branches:
            require_decoder("each layer of `blocks`", branch)
        return tuple(
            each.initial_state(
                batch_size, **half, **taken_by(each, "initial_state", max_length=max_length)
            )
            for each in self.branches
        )

    def step(
        self, x: Any, state: Any, *, mask: Any = None, **keywords: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        """Returns the outputs for the next steps, `x`, and the state after them."""
        require_taken(self, "step", keywords)
        mask, stepper = mask_of(x, mask), Stepper(state, len(self.branches))
        a, b = ops.split(as_tensor(x, wide_dtype(self.compute_dtype)), 2, axis=-1)
        for branch in self.branches:
            call, taken = functools.partial(stepper, branch), for_a_block(branch, "step", keywords)
            a, b = b, a + self._step(branch, mask, call, taken)(b)
        y = ops.cast(ops.concatenate([a, b], axis=-1), self.compute_dtype)
        return with_mask(y, mask), stepper.after

    def compute_output_shape(self, input_shape: Any) -> Any:
        if self.built and input_shape[-1] != self._built_channels:
            self._call_branches(input_shape, {})
        return input_shape

    def get_config(self) -> dict[str, Any]:
        held = sharing.held_configs(blocks=self._pairs())
        return super().get_config() | held | {"store_every": self.store_every}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**sharing.held_layers(config, "blocks"))


def _check_shape(branch: keras.Layer, shape: Any, output: Any) -> None:
    if not (hasattr(output, "shape") and can_be_equal(shape, shape_of(output))):
        raise ValueError(
            f"Each layer of `blocks` must return one tensor of its input's shape, {tuple(shape)}: "
            f"half the channels of the stack's. Received: {output!r} from layer '{branch.name}'"
        )


def _is_normalized(branch: keras.Layer) -> bool:
    """Goes by name, so as to know other libraries' norms."""
    names = (type(part).__name__ for part in parts(branch))
    return any("Norm" in name and not re.search("Weight|Spectral", name) for name in names)


def _routes(branch: keras.Layer) -> bool:
    """A rounding of a recovered input could send it to another expert."""
    return any(re.search("Expert|Mo[Ee]", type(part).__name__) for part in parts(branch))


def _tolerance(stack: keras.Layer) -> float:
    """Returns how far a recovered input may be off, given the coarsest arithmetic in `stack`."""
    dtypes = {getattr(part, "compute_dtype", "") for part in parts(stack)}
    dtypes.add(backend.recomputation.coarsest_product())
    return max(_TOLERANCES.get(dtype, _TOLERANCES["float32"]) for dtype in dtypes)
