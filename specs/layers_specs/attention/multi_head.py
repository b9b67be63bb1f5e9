"""The spec of the attention layer."""

import itertools
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Probe, Shape, Weight, Weights, choice, spec
from layers_specs.attention._average import average, in_reach
from layers_specs.blocks._parts import PART_KEYWORDS, Dense, part_keywords, weights_of
from layers_specs.convolution._shared import Decoder
from layers_specs.normalization.layer_normalization import LayerNorm
from layers_specs.normalization.rms_normalization import RMSNorm
from layers_specs.regularization.dropout import Noise
from layers_specs.sequence.rotary import rotary_embedding

_X = np.ones((2, 3, 4))
_MOST_SEARCHED = 8  # Of the probabilities of one query.


def _positions(real: Array, segments: Array) -> Array:
    places = np.zeros(real.shape, int)
    for row, (flags, ids) in enumerate(zip(real, segments, strict=True)):
        for _, run in itertools.groupby(np.flatnonzero(flags), ids.__getitem__):
            steps = list(run)
            places[row, steps] = range(len(steps))
    return places


def _decode_too_far(Attention: Any) -> Any:
    layer = Attention(1, causal=True)
    return layer.step(_X, layer.initial_state(2, step_shape=[4], max_length=2))[0]


@spec(
    cases={
        "rate": choice(0.0, 0.0, 0.0, 0.5),
        # Dropout is read off by a search, on a few heads and steps that see each other.
        "use": lambda rate: "self" if rate else choice("self", "packed", "placed", "cross"),
        "time": lambda rate: choice(2, 3) if rate else choice(1, 2, 3, 4),
        "depth": choice(4, 2),
        "num_heads": choice(2, 1.0),
        "num_key_value_heads": choice(None, 1),
        "head_dim": lambda depth: choice(2, 4, *[None] * (depth == 4)),
        "causal": choice(True, False),
        "window": choice(None, 2, 3),
        "rotary": lambda use: (
            None if use == "cross" else choice({}, None, {"base": 10, "layout": "interleaved"})
        ),
        "qk_norm": choice(None, "rms", LayerNorm(epsilon=0.5)),
        "soft_cap": choice(None, 1.5),
        "use_bias": choice(False, True),
        "value": lambda use, rng, shape: rng.normal(size=shape) if use == "cross" else None,
        "value_mask": lambda use, rng, shape: rng.random(shape) < 0.8 if use == "cross" else None,
        "attention_mask": lambda use, rng, shape: (
            rng.random(shape) < 0.8 if use == "cross" else None
        ),
        "positions": lambda use, rng, shape: rng.integers(0, 9, shape) if use == "placed" else None,
        "segments": lambda use, rng, shape: rng.integers(0, 2, shape) if use == "packed" else None,
        **PART_KEYWORDS,
    },
    raises={
        "is out of range": [
            {"num_heads": 0},
            {"head_dim": 1.5},
            {"causal": "no"},
            {"window": 0},
            {"qk_norm": "lair"},
            {"soft_cap": -1},
            {"use_bias": None},
            lambda Attention: Attention(1, rate=1),
            {"seed": 0.5},
        ],
        "is not a multiple": [
            lambda Attention: Attention(3, num_key_value_heads=2),
            lambda Attention: Attention(3)(_X),
        ],
        "`rotary` is not": [{"rotary": True}, {"rotary": {"theta": 10}}],
        "does not fit": [
            lambda Attention: Attention(1)(_X[0]),
            lambda Attention: Attention(1)(_X, _X[:1]),
            lambda Attention: Attention(1)(_X, _X, value_mask=np.ones((2, 2), bool)),
            lambda Attention: Attention(1)(_X, attention_mask=np.ones((2, 3, 3), bool)),
            lambda Attention: Attention(1)(_X, positions=np.ones((2, 2), int)),
            lambda Attention: Attention(1)(_X, segments=np.ones((2, 2), int)),
        ],
        "in cross-attention": [
            lambda Attention: Attention(1, rotary={})(_X, _X),
            lambda Attention: Attention(1)(_X, _X, segments=np.ones((2, 3), int)),
            lambda Attention: Attention(1)(_X, value_mask=np.ones((2, 3), bool)),
        ],
        "In decoding": [
            lambda Attention: Attention(1, causal=True).initial_state(1, step_shape=[4]),
            lambda Attention: (a := Attention(1)).step(_X, a.initial_state(2, step_shape=[4])),
        ],
        "runs past": _decode_too_far,
    },
    # Cutting off padding, as `masks` does, would move each query's place in `value`.
    takes_mask=lambda use, causal, window: not (use == "cross" and (causal or window)),
    causal=lambda causal, use: causal and use != "cross",
)
class Attention(Decoder):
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

    num_heads: int
    head_dim: int | None = None
    _: KW_ONLY
    num_key_value_heads: int | None = None
    causal: bool = False
    window: int | None = None
    rotary: Mapping[str, Any] | None = None
    qk_norm: Any = None
    soft_cap: float | None = None
    use_bias: bool = False
    rate: float = 0.0
    seed: int | None = None
    kernel_initializer: Any = "glorot_uniform"
    kernel_regularizer: Any = None

    def _sizes(self, depth: int) -> tuple[int, int, int]:
        heads = int(self.num_heads)
        return heads, self.num_key_value_heads or heads, self.head_dim or depth // heads

    def _norm(self) -> Any:
        return RMSNorm() if self.qk_norm == "rms" else self.qk_norm

    def weights(self, input_shape: Shape) -> list[Weight]:
        depth, options = input_shape[-1], {"use_bias": self.use_bias, **part_keywords(self)}
        heads, key_heads, size = self._sizes(depth)
        found = weights_of("query", Dense(heads * size, **options), (depth,))
        for name in ("key", "value"):
            found += weights_of(name, Dense(key_heads * size, **options), (depth,))
        found += weights_of("output", Dense(depth, **options), (heads * size,))
        for name in ("query_norm", "key_norm") if self.qk_norm else ():
            found += weights_of(name, self._norm(), (1, size))
        return found

    def _matters(self, shape: Shape, mask: Array | None) -> Array:
        """Where a draw shows in the outputs, in plain self-attention."""
        real = np.ones(shape[:2], bool) if mask is None else mask != 0
        pairs = (
            real[:, :, None]
            & real[:, None]
            & in_reach(shape[1], shape[1], self.causal, self.window)
        )
        return np.repeat(pairs[:, None], int(self.num_heads), 1)

    def draw_noise(self, rng: np.random.Generator, input_shape: Shape, mask: Array | None) -> Noise:
        if not self.rate:
            return {}
        matters = self._matters(input_shape, mask)
        return {"kept": (rng.random(matters.shape) >= self.rate) | ~matters}

    def recover_noise(
        self, probe: Probe, inputs: Array, weights: Weights, mask: Array | None
    ) -> Noise:
        if not self.rate:
            return {}
        heads, time = int(self.num_heads), inputs.shape[1]
        if heads * time > _MOST_SEARCHED:
            raise NotImplementedError("The search for its noise would take too long.")
        draws = np.reshape(
            [*itertools.product([True, False], repeat=heads * time)], (-1, heads, time)
        )
        errors = np.zeros(())
        # On mild inputs every weight is large enough to show.
        for x in (inputs, *np.random.default_rng(0).normal(0, 0.1, (2, *inputs.shape))):
            x = x.astype(np.float32).astype(float)
            found = probe(x)[0]
            tries = [self.call(x, weights, mask, {"kept": kept[:, None]}) for kept in draws]
            gaps = np.stack([abs(each - found).sum(-1) for each in tries], -1)
            errors = errors + np.nan_to_num(gaps / (gaps.mean(-1, keepdims=True) + 1e-30))
        kept = draws[errors.argmin(-1)].swapaxes(1, 2)
        return {"kept": kept | ~self._matters(inputs.shape, mask)}

    def call(
        self,
        inputs: Array,
        weights: Weights,
        mask: Array | None,
        noise: Noise | None,
        value: Array | None = None,
        value_mask: Array | None = None,
        attention_mask: Array | None = None,
        positions: Array | None = None,
        segments: Array | None = None,
    ) -> Array:
        heads, key_heads, size = self._sizes(inputs.shape[-1])
        real = np.ones(inputs.shape[:2], bool) if mask is None else mask != 0
        documents = np.zeros(real.shape, int) if segments is None else segments
        source, shown = (inputs, real) if value is None else (value, value_mask)

        def project(name: str, x: Array) -> Array:
            return np.asarray(x @ weights[f"{name}/kernel"] + weights.get(f"{name}/bias", 0))

        def prepare(name: str, x: Array, count: int) -> Array:
            x = project(name, x).reshape(*x.shape[:2], count, size)
            if name != "value" and self.qk_norm:
                x = self._norm().run(weights, under=f"{name}_norm", inputs=x).outputs
            if name != "value" and self.rotary is not None:
                places = _positions(real, documents) if positions is None else positions
                x = rotary_embedding(x, places, **self.rotary)
            return x

        visible = in_reach(inputs.shape[1], source.shape[1], self.causal, self.window)
        if shown is not None:
            visible = visible & (shown[:, None, None] != 0)
        if attention_mask is not None:
            visible = visible & (attention_mask != 0)
        if segments is not None:
            visible = visible & (segments[:, None, :, None] == segments[:, None, None])
        mixed = average(
            prepare("query", inputs, heads) / np.sqrt(size),
            prepare("key", source, key_heads),
            prepare("value", source, key_heads),
            visible,
            soft_cap=self.soft_cap,
            dropout=noise["kept"] / (1 - self.rate) if noise else 1.0,
        )
        return project("output", mixed.reshape(*inputs.shape[:2], heads * size))
