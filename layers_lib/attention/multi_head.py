"""The attention layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from layers_lib._backends.private_keras.attachments import set_mask
from layers_lib._core import ragged
from layers_lib._core.arguments import boolean, whole_number
from layers_lib._core.decoding import checked_batch_size, sequence_shape, steps_and_mask
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.masks import checked_mask, mask_of, with_mask, zeroed
from layers_lib._core.seeds import whole_numbers
from layers_lib._core.shapes import Shape, can_be_equal, shape_of
from layers_lib._core.symbolic import as_written
from layers_lib._core.tensors import as_tensor, nan_unless, passed
from layers_lib.attention import _cache
from layers_lib.attention._arguments import (
    checked_rule,
    checked_segments,
    mask_plane,
    unless_misfit,
)
from layers_lib.attention._averaging import averaged
from layers_lib.blocks._parts import Block
from layers_lib.normalization.templates import NormTemplate
from layers_lib.sequence._rotation import Rotation, checked_positions


@keras.saving.register_keras_serializable(package="layers_lib")
class Attention(Block):
    """Multi-head attention to its own inputs, or to a `value`, with a cache for decoding.

    `y = output(dot_product_attention(turn(norm(query(x))), turn(norm(key(v))), value(v)))`

    `v` is the argument `value`, or else `x`. `query`, `key`, `value` and `output` are Keras `Dense`
    layers, the attributes `query_dense` and so on, so `enable_lora` and `quantize` work as on any.
    The weights are theirs in that order, then those of `query_norm` and `key_norm`.

    Args:
        num_heads: The number of query heads.
        head_dim: The depth of each. By default the inputs' depth over `num_heads`.
        num_key_value_heads: Neighbouring query heads share one of these. By default `num_heads`.
        causal: As in `dot_product_attention`.
        window: As in `dot_product_attention`. Masked steps count towards it.
        rotary: `None`, or a mapping of `rotary_embedding`'s options. `{}` means its defaults.
        qk_norm: A norm as in `Residual`, or `None`. It sees each head's query or key as an example.
        soft_cap: As in `dot_product_attention`.
        use_bias: Whether the four projections have biases.
        rate: The probability of dropping each attention weight in training.
        seed: Makes the sequence of draws repeatable.
        kernel_initializer: Gives each kernel its first values, as in Keras.
        kernel_regularizer: A penalty on each kernel, as in Keras.

    Call arguments:
        inputs: `Float[batch time depth]`.
        value: `Float[batch keys depth]`, of any depth. What to attend to, if not `inputs`.
        mask: `Bool[batch time]`. Masked steps are not attended to. It is passed on.
        value_mask: `Bool[batch keys]`. The same for `value`. By default its Keras mask.
        attention_mask: `Bool[#batch #num_heads #time #keys]`. As in `dot_product_attention`.
        positions: `Int[#batch time]`. For `rotary`. By default they start at 0, again wherever
            `segments` changes, and masked steps take up none.
        segments: `Int[batch time]`. As in `dot_product_attention`.
        training: Whether to drop.

    Returns:
        `Float[batch time depth]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` returns an
            empty cache for up to `max_length` steps, masked ones included. With a `window` it holds
            only that, and needs no `max_length`. Each of its tensors has the batch first.
        step: `step(x, state, *, mask=None, **call_keywords)` returns `(y, state)`, with no dropout.
            `x` may be a whole prompt. `positions` and `segments` go on from the last real step
            unless they are given. Cross-attention caches nothing: give it `value` at each step, and
            call it first if that has another depth.

    Raises:
        ValueError: If an option is out of range: `num_heads`, `head_dim`, `causal`, `window`,
            `qk_norm`, `soft_cap`, `use_bias`, `rate` or `seed`.
        ValueError: If `num_heads` is not a multiple of `num_key_value_heads` or, with no
            `head_dim`, does not divide the depth.
        ValueError: If `rotary` is not a mapping of options that fit.
        ValueError: If the shape of `inputs`, `value`, `mask`, `value_mask`, `attention_mask`,
            `positions` or `segments` does not fit.
        ValueError: If `rotary` or `segments` is used in cross-attention, or `value_mask` is not.
        ValueError: In decoding, if self-attention is not `causal` or has an `attention_mask`, if
            cross-attention is `causal` or has a `window`, or if the cache needs a `max_length`.
        InvalidArgumentError: If decoding runs past `max_length`. Under XLA the outputs are NaN.

    Examples:
        >>> layer = Attention(1, causal=True, kernel_initializer="ones")
        >>> layer(np.array([[[0.0], [1.0]]]))
        [[[0.000], [0.731]]]
        >>> state = layer.initial_state(1, max_length=2)
        >>> first, state = layer.step(np.array([[[0.0]]]), state)
        >>> layer.step(np.array([[[1.0]]]), state)[0]
        [[[0.731]]]

    References:
        Vaswani et al., 2017, "Attention Is All You Need", arXiv:1706.03762. Henry et al., 2020,
        "Query-Key Normalization for Transformers", arXiv:2010.04245.
    """

    def __init__(
        self,
        num_heads: int,
        head_dim: int | None = None,
        *,
        num_key_value_heads: int | None = None,
        causal: bool = False,
        window: int | None = None,
        rotary: Mapping[str, Any] | None = None,
        qk_norm: Any = None,
        soft_cap: float | None = None,
        use_bias: bool = False,
        rate: float = 0.0,
        seed: int | None = None,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        kwargs = {"autocast": False, **kwargs}  # A float mask must be refused, not rounded.
        super().__init__(rate, seed, kernel_initializer, kernel_regularizer, **kwargs)
        self.num_heads = whole_number("num_heads", num_heads, minimum=1)
        self.head_dim = None if head_dim is None else whole_number("head_dim", head_dim, minimum=1)
        shared = num_heads if num_key_value_heads is None else num_key_value_heads
        self.num_key_value_heads = whole_number("num_key_value_heads", shared, minimum=1)
        if self.num_heads % self.num_key_value_heads:
            raise ValueError(
                "`num_heads` must be a multiple of `num_key_value_heads`. "
                f"Received: num_heads={num_heads}, num_key_value_heads={shared}"
            )
        self._rule = checked_rule(causal, window, soft_cap)
        self._rotation = None if rotary is None else Rotation.of_mapping("rotary", rotary)
        self._norm = None if qk_norm is None else NormTemplate.of_norm(qk_norm, "qk_norm")
        self.use_bias = boolean("use_bias", use_bias)
        self._is_self_attention = self._rule.causal or rotary is not None  # For a stack's `value`.

    def build(self, inputs_shape: Shape, value_shape: Shape | None = None) -> None:
        depth: Any = self.compute_output_shape(inputs_shape, value_shape)[-1]
        if self.head_dim is None and depth % self.num_heads:
            raise ValueError(
                f"With no `head_dim`, `num_heads` must divide the depth of the inputs, {depth}. "
                f"Received: num_heads={self.num_heads}"
            )
        self._size = size = self.head_dim or depth // self.num_heads
        if self._rotation:
            self._rotation.width(size, "each head, given `rotary`,")
        width, shared_width = self.num_heads * size, self.num_key_value_heads * size

        def dense(name: str, shape: Shape, units: int) -> Any:
            return self._dense(name, tuple(shape), units, use_bias=self.use_bias)

        self.query_dense = dense("query", inputs_shape, width)
        self.key_dense = dense("key", value_shape or inputs_shape, shared_width)
        self.value_dense = dense("value", value_shape or inputs_shape, shared_width)
        self.output_dense = dense("output", (*inputs_shape[:2], width), depth)
        self.query_norm, self.key_norm = (self._new_norm(f"{x}_norm") for x in ("query", "key"))
        self.dropout.build(inputs_shape)
        self._built_shape = tuple(inputs_shape)

    def _new_norm(self, name: str) -> Any:
        if self._norm is None:
            return None
        norm = self._norm.make(name, self.dtype_policy)
        norm.trainable = self.trainable
        norm(keras.KerasTensor((None, self._size), self.compute_dtype))
        return norm

    @as_written
    def call(
        self,
        inputs: Any,
        value: Any = None,
        *,
        mask: Any = None,
        value_mask: Any = None,
        attention_mask: Any = None,
        positions: Any = None,
        segments: Any = None,
        training: bool = False,
    ) -> Any:
        ragged.refuse([inputs, value], "`inputs` or `value`")
        self._check_use(value, value_mask, segments)
        x, mask = self._real_steps("mask", inputs, mask_of(inputs, mask))
        source, shown = x, mask
        if value is not None:
            source, shown = self._real_steps("value_mask", value, mask_of(value, value_mask))
        self.compute_output_shape(shape_of(x), shape_of(source))
        if segments is not None:
            segments = checked_segments(segments, x, x)
        if positions is not None:
            positions = checked_positions(positions, x)
        elif self._rotation and (mask is not None or segments is not None):
            zeros = ops.zeros(ops.shape(x)[:1], "int32")
            ids = None if segments is None else ops.cast(segments, "int32")
            positions = _cache.positions_of(_as_numbers(mask, x), ids, zeros, zeros)
        query, key, value = self._heads(x, source, mask, shown, positions, training)
        planes = [] if attention_mask is None else [mask_plane(attention_mask, query, key)]
        planes += [] if shown is None else [shown[:, None, None]]
        return self._mixed(query, key, value, planes, segments, segments, training)

    def _check_use(self, value: Any, value_mask: Any, segments: Any) -> None:
        if value is None and value_mask is not None:
            raise ValueError("`value_mask` describes `value`. For self-attention, pass `mask`.")
        if value is not None and (self._rotation or segments is not None):
            raise ValueError(
                "`rotary` and `segments` need queries and keys of one sequence, and `value` was "
                "given. For self-attention leave it out. Otherwise use `attention_mask`."
            )

    def _real_steps(self, name: str, x: Any, mask: Any) -> tuple[Any, Any]:
        """Returns `x` with zeros where masked, which keep a NaN from the kernels' gradients."""
        x = as_tensor(x, self.compute_dtype)
        mask = None if mask is None else checked_mask(as_tensor(mask), x, name=name)
        return zeroed(x, mask), mask

    def _heads(
        self, x: Any, source: Any, mask: Any, shown: Any, positions: Any, training: bool
    ) -> tuple[Any, Any, Any]:
        def split(dense: Any, x: Any, norm: Any = None, real: Any = None) -> Any:
            y, count = dense(x), dense.units // self._size
            if norm is not None:
                rows = ops.reshape(y, [-1, self._size])
                real = None if real is None else ops.repeat(ops.reshape(real, [-1]), count)
                y = norm(with_mask(rows, real), training=training)
            return ops.reshape(y, [*ops.shape(x)[:2], count, self._size])

        query = split(self.query_dense, x, self.query_norm, mask)
        key = split(self.key_dense, source, self.key_norm, shown)
        if self._rotation:
            query, key = self._rotation.turned([query, key], positions)
        return query, key, split(self.value_dense, source)

    def _mixed(
        self, query: Any, key: Any, value: Any, planes: list[Any], own: Any, others: Any, drop: bool
    ) -> Any:
        """`own` and `others` are the segments of the queries and of the keys, or `None`."""
        rule = dataclasses.replace(self._rule, is_packed=own is not None)
        if own is not None:
            planes = [own[:, None, :, None], others[:, None, None], *planes]
        seeds = []
        if drop and self.dropout.rate:
            rule = dataclasses.replace(rule, rate=self.dropout.rate)
            seeds = [whole_numbers([2], self.dropout.seed_generator)]
        q, k, v = (ops.cast(x, wide_dtype(self.compute_dtype)) for x in (query, key, value))
        y = unless_misfit(averaged(rule, [q * self._size**-0.5, k, v], seeds + planes), key, planes)
        y = ops.reshape(y, [*ops.shape(query)[:2], self.query_dense.units])
        return self.output_dense(ops.cast(y, self.compute_dtype))

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> dict[str, Any]:
        """Returns the state before the first step."""
        sequence_shape(self, self._built_shape, step_shape)
        limits = [] if self._rule.window is None else [self._rule.window]
        if max_length is not None:
            max_length = whole_number("max_length", max_length, minimum=1, maximum=2**31 - 1)
            limits.append(max_length)
        if self._rule.causal and not limits:
            raise ValueError(
                "With no `window`, the cache needs `max_length`: the steps of the prompt and all "
                "that follow. Received: max_length=None"
            )
        return _cache.empty(
            checked_batch_size(batch_size),
            min(limits) if self._rule.causal else 0,
            (self.num_key_value_heads, self._size),
            self.compute_dtype,
            max_length or _cache.NO_LIMIT,
        )

    @as_written
    def step(
        self,
        x: Any,
        state: Any,
        *,
        mask: Any = None,
        value: Any = None,
        value_mask: Any = None,
        attention_mask: Any = None,
        positions: Any = None,
        segments: Any = None,
    ) -> tuple[Any, Any]:
        """Returns the outputs for the next steps, `x`, and the state after them."""
        self._check_decoding(value, attention_mask)
        self._check_use(value, value_mask, segments)
        x, mask = self._real_steps("mask", *steps_and_mask(self, x, mask))
        if value is not None:
            masks = {"mask": mask, "value_mask": value_mask, "attention_mask": attention_mask}
            return self(x, value, **masks, training=False), state
        cached, cursor = _cache.from_state(state, x, (self.num_key_value_heads, self._size))
        real, count = _as_numbers(mask, x), ops.shape(x)[1]
        if segments is not None:
            segments = ops.cast(checked_segments(segments, x, x), "int32")
        if positions is None:
            positions = _cache.positions_of(real, segments, cursor.position, cursor.segment)
        positions = checked_positions(positions, x)
        own = ops.zeros_like(real) + cursor.segment[:, None] if segments is None else segments
        query, key, value = self._heads(x, x, mask, mask, positions, training=False)
        new = _cache.Steps(key, value, real, own)
        seen, cached, oldest = _cache.extended(cached, cursor.oldest, new)
        planes = [seen.real[:, None, None] > 0]
        y = self._mixed(query, seen.keys, seen.values, planes, own, seen.segments, drop=False)

        is_open = cursor.room == _cache.NO_LIMIT
        message = "Decoding has run past `max_length`. Give `initial_state` a larger one."
        fits = passed(is_open | (cursor.room >= count), message)
        cursor = _cache.Cursor(
            _cache.of_the_last_real(real, ops.cast(positions, "int32") + 1, cursor.position),
            _cache.of_the_last_real(real, own, cursor.segment),
            ops.where(is_open, cursor.room, ops.maximum(cursor.room - count, 0)),
            oldest,
        )
        y = nan_unless(fits[:, None, None], y)
        set_mask(y, mask)
        return y, _cache.as_state(cached, cursor)

    def _check_decoding(self, value: Any, attention_mask: Any) -> None:
        rule = self._rule
        if value is None and (not rule.causal or attention_mask is not None):
            raise ValueError(
                "Decoding self-attention needs `causal=True`, and `mask` or `segments` in place of "
                f"an `attention_mask`. Received: causal={rule.causal}, and no `value`"
            )
        if value is not None and (rule.causal or rule.window):
            raise ValueError(
                "Decoding cross-attention needs `causal=False` and no `window`: a step cannot know "
                f"its place in `value`. Received: causal={rule.causal}, window={rule.window}"
            )

    def compute_output_shape(self, inputs_shape: Shape, value_shape: Shape | None = None) -> Shape:
        shapes = [tuple(inputs_shape), tuple(value_shape or inputs_shape)]
        known = [self.query_dense, self.key_dense] if self.built else []
        if not (
            all(len(shape) == 3 and isinstance(shape[2], int) for shape in shapes)
            and can_be_equal(shapes[0][:1], shapes[1][:1])
            and all(d.input_spec.axes[-1] == s[2] for d, s in zip(known, shapes, strict=False))
        ):
            raise ValueError(
                "`inputs` and any `value` must be [batch, steps, depth], of one batch and of the "
                f"known depths that the layer was built for. Received shapes: {shapes}"
            )
        return shapes[0]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask

    def get_config(self) -> dict[str, Any]:
        names = "num_heads", "head_dim", "num_key_value_heads", "use_bias"
        own = {name: getattr(self, name) for name in names}
        own |= {name: getattr(self._rule, name) for name in ("causal", "window", "soft_cap")}
        own["rotary"] = self._rotation and dataclasses.asdict(self._rotation)
        return super().get_config() | own | {"qk_norm": self._norm and self._norm.serialized()}


def _as_numbers(mask: Any, x: Any) -> Any:
    return ops.ones(ops.shape(x)[:2], "int32") if mask is None else ops.cast(mask, "int32")
