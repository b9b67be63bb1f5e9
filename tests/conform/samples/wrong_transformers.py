"""The faults that users have reported in other libraries' Transformer layers."""

import dataclasses

from keras import ops

import layers_lib as ll


def divides_by_the_deviation(x, gamma=None, *, axis=-1, epsilon=1e-6):
    mean = ops.mean(x, axis, keepdims=True)
    ratio = (ops.mean(x**2, axis, keepdims=True) + epsilon) / (
        ops.mean((x - mean) ** 2, axis, keepdims=True) + epsilon
    )
    return ll.rms_norm(x, gamma, axis=axis, epsilon=epsilon) * ops.sqrt(ratio)


def squares_in_16_bits(x, gamma=None, *, axis=-1, epsilon=1e-6):
    fits = ops.isfinite(ops.mean(x * x, axis, keepdims=True))
    return ll.rms_norm(x, gamma, axis=axis, epsilon=epsilon) * ops.cast(fits, x.dtype)


def rounds_its_positions(x, positions=None, **options):
    positions = ops.arange(ops.shape(x)[1])[None] if positions is None else positions
    narrow = "bfloat16" if x.dtype == "bfloat16" else "float64"
    return ll.rotary_embedding(x, ops.cast(ops.cast(positions, narrow), "int32"), **options)


def always_interleaves(x, positions=None, **options):
    return ll.rotary_embedding(x, positions, **options | {"layout": "interleaved"})


class IgnoresTheOffset(ll.Attention):
    def step(self, x, state, **keywords):
        return super().step(x, state | {"position": 0 * state["position"]}, **keywords)


class CountsPadding(ll.Attention):
    def step(self, x, state, **keywords):
        y, after = super().step(x, state, **keywords)
        return y, after | {"position": state["position"] + ops.shape(x)[1]}


class SeesTheFutureWithDropout(ll.Attention):
    def _mixed(self, query, key, value, planes, own, others, drop):
        rule = self._rule
        self._rule = dataclasses.replace(
            rule, causal=rule.causal and not (drop and self.dropout.rate)
        )
        outputs = super()._mixed(query, key, value, planes, own, others, drop)
        self._rule = rule
        return outputs


def averages_what_is_all_hidden(query, key, value, **options):
    ones = ops.ones_like(value[..., :1])
    is_blind = ll.dot_product_attention(query, key, ones, **options) == 0
    mean = ll.dot_product_attention(0 * query, key, value)
    return ops.where(is_blind, mean, ll.dot_product_attention(query, key, value, **options))


def lines_up_the_first_key(query, key, value, *, causal=False, attention_mask=None, **options):
    if causal:
        past = ops.tri(query.shape[1], key.shape[1], dtype="bool")[None, None]
        attention_mask = past if attention_mask is None else past & attention_mask
    return ll.dot_product_attention(query, key, value, attention_mask=attention_mask, **options)


def alternates_its_key_heads(query, key, value, **options):
    key, value = (ops.tile(x, [1, 1, query.shape[2] // x.shape[2], 1]) for x in (key, value))
    return ll.dot_product_attention(query, key, value, **options)


def one_too_wide(query, key, value, *, window=None, **options):
    return ll.dot_product_attention(query, key, value, window=window and window + 1, **options)


class BalancesPadding(ll.MixtureOfExperts):
    def _add_balance(self, probabilities, chosen, real):
        super()._add_balance(probabilities, chosen, ops.ones_like(real))


class TakesTheSoftmaxTwice(ll.MixtureOfExperts):
    def _add_balance(self, probabilities, chosen, real):
        super()._add_balance(ops.softmax(probabilities), chosen, real)


class AlwaysRenormalizes(ll.MixtureOfExperts):
    def build(self, input_shape):
        super().build(input_shape)
        self.renormalize = self.renormalize is not None or None
