"""The mixture of experts."""

import math
from typing import Any

import keras
from keras import ops

from layers_lib._backends.private_keras.attachments import set_mask
from layers_lib._core import ragged
from layers_lib._core.arguments import boolean, real_number, whole_number
from layers_lib._core.decoding import Stepper, sequence_shape, steps_and_mask
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.masks import checked_mask, zeroed
from layers_lib._core.options import (
    resolved_option,
    serialized_options,
    weight_keywords,
    weight_options,
)
from layers_lib._core.replicas import from_each_replica, mean_to_add
from layers_lib._core.shapes import Shape, is_unknowable
from layers_lib._core.symbolic import as_written
from layers_lib._core.tensors import as_tensor, constant, largest
from layers_lib.blocks._dispatch import Dispatch


@keras.saving.register_keras_serializable(package="layers_lib")
class MixtureOfExperts(keras.layers.Layer):
    """Sends each position through the few feed-forward blocks that a router chooses for it.

    `y = sum(weight[e] * expert[e](x))` over the `top_k` largest of `p = softmax(x @ router)`.

    No position is dropped, and the cost follows `top_k`, not the number of experts. The router
    computes in at least float32, and of equal experts takes the first. An expert is a dense
    `FeedForward` with no biases. The weights are `router`, `[depth, experts]`, then the experts'
    stacked kernels: `hidden_kernel`, `[experts, depth, hidden_units]` or twice as wide, and
    `output_kernel`, `[experts, hidden_units, depth]`.

    In training it passes `balance * experts * sum(f * mean(p))` to `add_loss`, where `f` is each
    expert's share of all assignments. Both are over the real positions of the whole batch, however
    replicas share it.

    Args:
        experts: Their number.
        hidden_units: The depth inside each.
        top_k: How many each position goes through.
        renormalize: Whether `weight` is `p` divided by its sum over the chosen experts, or `p`
            itself. `None` means yes unless `top_k` is 1, where the router would get no gradient.
        balance: The weight of the loss that evens out the experts' loads.
        activation: A Keras activation, by name, or a function that treats each position alone.
        gated: As in `FeedForward`.
        kernel_initializer: Gives the router and each expert's kernels their first values.
        kernel_regularizer: A penalty on each of the three weights, as in Keras.

    Call arguments:
        inputs: `Float[batch time depth]`, or any other rank from 2.
        mask: `Bool[batch time]`. Masked positions stay out of the loss. It is passed on.
        training: Whether to add the loss.

    Returns:
        `Float[batch time depth]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` returns an
            empty tuple.
        step: `step(x, state, *, mask=None)` returns `(y, state)`.

    Raises:
        ValueError: If an option is out of range: `experts`, `hidden_units`, `top_k`,
            `renormalize`, `balance`, `activation` or `gated`.
        ValueError: If `inputs` has no known depth, or too few axes.
        ValueError: If `mask` does not have the shape of the positions.

    Examples:
        >>> options = {"activation": "relu", "gated": False, "kernel_initializer": "ones"}
        >>> MixtureOfExperts(4, 3, **options)(np.array([[[2.0]]]))
        [[[6.000]]]
        >>> MixtureOfExperts(4, 3, top_k=1, **options)(np.array([[[2.0]]]))
        [[[1.500]]]

    References:
        Shazeer et al., 2017, "Outrageously Large Neural Networks", arXiv:1701.06538. Fedus, Zoph
        and Shazeer, 2021, "Switch Transformers", arXiv:2101.03961. Gale et al., 2022, "MegaBlocks",
        arXiv:2211.15841.
    """

    def __init__(
        self,
        experts: int,
        hidden_units: int,
        *,
        top_k: int = 2,
        renormalize: bool | None = None,
        balance: float = 0.01,
        activation: Any = "silu",
        gated: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})  # The router sees the inputs unrounded.
        self.experts = whole_number("experts", experts, minimum=1)
        self.hidden_units = whole_number("hidden_units", hidden_units, minimum=1)
        self.top_k = whole_number("top_k", top_k, minimum=1, maximum=self.experts)
        self.renormalize = None if renormalize is None else boolean("renormalize", renormalize)
        self.balance = real_number("balance", balance, minimum=0)
        self.activation = resolved_option("activation", activation)
        if isinstance(self.activation, keras.Layer):
            raise ValueError(
                "`activation` must be a name or a function: the experts would share a layer's "
                f"weights. Received: activation={activation!r}"
            )
        self.gated = boolean("gated", gated)
        self._kernel_options = weight_options(
            False, kernel_initializer=kernel_initializer, kernel_regularizer=kernel_regularizer
        )
        self._built_shape: Shape | None = None
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        depth, experts = self.compute_output_shape(input_shape)[-1], self.experts

        def options() -> dict[str, Any]:
            return weight_keywords("kernel", {**self._kernel_options, "kernel_constraint": None})

        def each_by_itself(shape: Shape, dtype: Any = None) -> Any:
            starts = (_with_a_later_seed(options()["initializer"], n) for n in range(experts))
            return ops.stack([start(shape[1:], dtype) for start in starts])

        def stacked(name: str, *shape: Any) -> Any:
            keywords = options() | {"initializer": each_by_itself}
            return self.add_weight((experts, *shape), name=name, autocast=False, **keywords)

        self.router = self.add_weight((depth, experts), name="router", autocast=False, **options())
        self.hidden_kernel = stacked("hidden_kernel", depth, self.hidden_units * (1 + self.gated))
        self.output_kernel = stacked("output_kernel", self.hidden_units, depth)
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: depth})
        self._built_shape = tuple(input_shape)

    @as_written
    def call(self, inputs: Any, mask: Any = None, training: bool = False) -> Any:
        ragged.refuse(inputs)
        dtype, wide = self.compute_dtype, wide_dtype(self.compute_dtype)
        x = zeroed(as_tensor(inputs, wide), mask)
        if is_unknowable(*ops.shape(x)):
            return ops.cast(x, dtype)
        rows = ops.reshape(x, [-1, x.shape[-1]])
        logits = rows @ as_tensor(self.router, wide)
        probabilities, chosen = ops.softmax(logits), _likeliest(logits, self.top_k)
        if training and self.balance:
            real = ops.ones_like(x[..., 0]) if mask is None else checked_mask(mask, x)
            self._add_balance(probabilities, chosen, ops.reshape(ops.cast(real, wide), [-1, 1]))
        shares = ops.take_along_axis(probabilities, chosen, 1)
        if self.top_k > 1 if self.renormalize is None else self.renormalize:
            shares = shares / ops.sum(shares, 1, keepdims=True)

        dispatch = Dispatch.of(chosen, self.experts)
        hidden = dispatch.sent(ops.cast(rows, dtype))
        hidden = dispatch.multiplied(hidden, as_tensor(self.hidden_kernel, dtype))
        if self.gated:
            value, gate = ops.split(hidden, 2, -1)
            hidden = value * self._activated(gate)
        else:
            hidden = self._activated(hidden)
        results = dispatch.returned(
            dispatch.multiplied(hidden, as_tensor(self.output_kernel, dtype))
        )
        y = ops.sum(ops.cast(results, wide) * shares[..., None], 1)
        return ops.cast(ops.reshape(y, ops.shape(x)), dtype)

    def _activated(self, blocks: Any) -> Any:
        rows = self.activation(ops.reshape(blocks, [-1, self.hidden_units]))
        return ops.reshape(rows, ops.shape(blocks))

    def _add_balance(self, probabilities: Any, chosen: Any, real: Any) -> None:
        is_chosen = ops.any(chosen[..., None] == ops.arange(self.experts, dtype="int32"), 1)
        counts = ops.sum(ops.cast(is_chosen, real.dtype) * real, 0, keepdims=True)
        counts = ops.sum(from_each_replica(ops.stop_gradient(counts), "use `balance=0`"), 0)
        loads = counts / ops.maximum(ops.sum(counts), 1)
        total = ops.sum(probabilities * loads * real) * (self.balance * self.experts)
        self.add_loss(mean_to_add(total, ops.sum(real)))

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> tuple[()]:
        """Returns the state before the first step."""
        sequence_shape(self, self._built_shape, step_shape)
        return ()

    def step(self, x: Any, state: Any, *, mask: Any = None) -> tuple[Any, tuple[Any, ...]]:
        """Returns the outputs for the next steps, `x`, and the state after them."""
        mask = steps_and_mask(self, x, mask)[1]
        y = self.call(x, mask)
        set_mask(y, mask)
        return y, Stepper(state, 0).after

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 2 or not isinstance(input_shape[-1], int):
            raise ValueError(
                "`inputs` must be one tensor with a batch axis and a known depth. "
                f"Received: inputs of shape {input_shape}"
            )
        return tuple(input_shape)

    def get_config(self) -> dict[str, Any]:
        names = "experts", "hidden_units", "top_k", "renormalize", "balance", "gated"
        options = serialized_options({"activation": self.activation, **self._kernel_options})
        return super().get_config() | {name: getattr(self, name) for name in names} | options


def _likeliest(logits: Any, count: int) -> Any:
    """Not `top_k`, whose order among equals varies, nor Keras's `argmax`, which LiteRT lacks."""
    logits, chosen = ops.stop_gradient(logits), []
    numbers = ops.arange(logits.shape[1], dtype="int32")
    for _ in range(count):
        is_best = logits == largest(logits, 1, keepdims=True)
        earlier = ops.cumsum(ops.cast(is_best, "int32"), 1)[:, :-1] == 0
        chosen.append(ops.sum(ops.cast(earlier, "int32"), 1, keepdims=True))
        logits = ops.where(chosen[-1] == numbers, constant(-math.inf, logits.dtype), logits)
    return ops.concatenate(chosen, 1)


def _with_a_later_seed(initializer: Any, offset: int) -> Any:
    """One seed would make all the experts equal."""
    config = initializer.get_config() if hasattr(initializer, "get_config") else {}
    if not isinstance(config.get("seed"), int):
        return initializer
    return type(initializer).from_config(config | {"seed": config["seed"] + offset})
