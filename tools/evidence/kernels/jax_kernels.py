"""Model-written JAX test subjects: plain formulas, right twins and subtly wrong kernels."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax


def _wide(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def gated_scan_plain(gate, x):
    def step(state, pair):
        state = pair[0] * state + pair[1]
        return state, state

    return lax.scan(step, jnp.zeros_like(x[0]), (jax.nn.sigmoid(gate), x))[1]


def _compose(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def _local_scans(gate, x, chunk):
    decay, x = jax.nn.sigmoid(_wide(gate)), _wide(x)
    for start in range(0, len(x), chunk):
        rows = slice(start, start + chunk)
        yield lax.associative_scan(_compose, (decay[rows], x[rows]))


def gated_scan_right(gate, x, chunk=16):
    state, pieces = 0.0, []
    for decay, local in _local_scans(gate, x, chunk):
        pieces.append(local + decay * state)
        state = local[-1] + decay[-1] * state
    return jnp.concatenate(pieces).astype(x.dtype)


def gated_scan_wrong(gate, x, chunk=16):
    state, pieces = 0.0, []
    for decay, local in _local_scans(gate, x, chunk):
        pieces.append(local + decay * state)
        state = local[-1]
    return jnp.concatenate(pieces).astype(x.dtype)


def logsumexp_plain(x):
    return jax.nn.logsumexp(x, axis=-1)


def _streamed_logsumexp(x, peak, block):
    total = 0.0
    for start in range(0, x.shape[-1], block):
        piece = _wide(x[..., start : start + block])
        new_peak = lax.stop_gradient(jnp.maximum(peak, piece.max(-1)))
        total = total * jnp.exp(peak - new_peak) + jnp.exp(piece - new_peak[..., None]).sum(-1)
        peak = new_peak
    return (peak + jnp.log(total)).astype(x.dtype)


def logsumexp_right(x, block=128):
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return _streamed_logsumexp(x, jnp.full(x.shape[:-1], jnp.finfo(wide).min, wide), block)


def logsumexp_wrong(x, block=128):
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return _streamed_logsumexp(x, jnp.zeros(x.shape[:-1], wide), block)


def gelu_plain(x):
    return 0.5 * x * (1 + lax.erf(x / math.sqrt(2)))


def _normal_cdf(x):
    return 0.5 * lax.erfc(-x / math.sqrt(2))


def _gelu(x):
    return (_wide(x) * _normal_cdf(_wide(x))).astype(x.dtype)


def _gelu_forward(x):
    return _gelu(x), x


def _gelu_backward_right(x, grad):
    z = _wide(x)
    slope = _normal_cdf(z) + z * jnp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    return ((_wide(grad) * slope).astype(x.dtype),)


def _gelu_backward_wrong(x, grad):
    z, c = jnp.clip(_wide(x), -10, 10), math.sqrt(2 / math.pi)
    t = jnp.tanh(c * (z + 0.044715 * z**3))
    slope = 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * c * (1 + 3 * 0.044715 * z * z)
    return ((_wide(grad) * slope).astype(x.dtype),)


@jax.custom_vjp
def gelu_right(x):
    return _gelu(x)


@jax.custom_vjp
def gelu_wrong(x):
    return _gelu(x)


gelu_right.defvjp(_gelu_forward, _gelu_backward_right)
gelu_wrong.defvjp(_gelu_forward, _gelu_backward_wrong)


def binary_cross_entropy_plain(logits, labels):
    return -jnp.where(labels, jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits))


def binary_cross_entropy_right(logits, labels):
    z = jnp.where(labels, -_wide(logits), _wide(logits))
    return jnp.logaddexp(z, 0).astype(logits.dtype)


def binary_cross_entropy_wrong(logits, labels):
    z = jnp.where(labels, -_wide(logits), _wide(logits))
    return (jnp.maximum(z, 0) + jnp.log1p(jnp.exp(-jnp.abs(z)))).astype(logits.dtype)


def top_two_gates_plain(logits):
    rank = jnp.argsort(jnp.argsort(logits, axis=-1, descending=True), axis=-1)
    return jax.nn.softmax(jnp.where(rank < 2, logits, -jnp.inf))


def top_two_gates_right(logits):
    wide = _wide(logits)
    _, experts = lax.top_k(jnp.where(wide == 0, 0, wide), 2)
    chosen = (experts[..., None] == jnp.arange(wide.shape[-1])).any(-2)
    return jax.nn.softmax(jnp.where(chosen, wide, -jnp.inf)).astype(logits.dtype)


def top_two_gates_wrong(logits):
    wide = _wide(logits)
    best, _ = lax.top_k(wide, 2)
    chosen = wide >= best[..., -1:]
    return jax.nn.softmax(jnp.where(chosen, wide, -jnp.inf)).astype(logits.dtype)


class _GroupNorm(nnx.Module):
    def __init__(self, features, groups=2, eps=1e-5, *, rngs=None):
        self.scale = nnx.Param(jnp.ones(features))
        self.bias = nnx.Param(jnp.zeros(features))
        self.groups, self.eps = groups, eps

    def _grouped(self, x):
        return x.reshape(*x.shape[:2], self.groups, x.shape[-1] // self.groups)

    def _moments(self, x):
        grouped = self._grouped(_wide(x))
        shifted = grouped - lax.stop_gradient(grouped[:, :1, :, :1])
        centred = shifted - shifted.mean((1, 3), keepdims=True)
        return centred, jnp.square(centred).mean((1, 3), keepdims=True)

    def _affine(self, normed, x):
        return normed.reshape(x.shape) * self.scale[...] + self.bias[...]


class GroupNormPlain(_GroupNorm):
    def __call__(self, x):
        grouped = self._grouped(x)
        mean, variance = grouped.mean((1, 3), keepdims=True), grouped.var((1, 3), keepdims=True)
        return self._affine((grouped - mean) / jnp.sqrt(variance + self.eps), x).astype(x.dtype)


class GroupNormRight(_GroupNorm):
    def __call__(self, x):
        centred, variance = self._moments(x)
        return self._affine(centred * lax.rsqrt(variance + self.eps), x).astype(x.dtype)


class GroupNormWrong(_GroupNorm):
    def __call__(self, x):
        centred, variance = self._moments(x)
        return self._affine(centred * lax.rsqrt(jnp.maximum(variance, self.eps)), x).astype(x.dtype)


class _WindowAttention(eqx.Module):
    projection: jax.Array
    window: int = eqx.field(static=True)

    def __init__(self, features, window=24, *, key):
        self.projection = jax.random.normal(key, (3, features, features)) / math.sqrt(features)
        self.window = window

    def _banded(self, x, reach):
        q, k, v = _wide(x) @ _wide(self.projection)
        pieces = []
        for start in range(0, len(x), self.window):
            first, stop = max(start - self.window, 0), min(start + self.window, len(x))
            lag = jnp.arange(start, stop)[:, None] - jnp.arange(first, stop)
            scores = q[start:stop] @ k[first:stop].T / math.sqrt(x.shape[-1])
            scores = jnp.where((lag >= 0) & (lag <= reach), scores, -jnp.inf)
            pieces.append(jax.nn.softmax(scores) @ v[first:stop])
        return jnp.concatenate(pieces).astype(x.dtype)


class WindowAttentionPlain(_WindowAttention):
    def __call__(self, x):
        q, k, v = x @ self.projection
        lag = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
        scores = q @ k.T / math.sqrt(x.shape[-1])
        scores = jnp.where((lag >= 0) & (lag < self.window), scores, -jnp.inf)
        return (jax.nn.softmax(scores) @ v).astype(x.dtype)


class WindowAttentionRight(_WindowAttention):
    def __call__(self, x):
        return self._banded(x, self.window - 1)


class WindowAttentionWrong(_WindowAttention):
    def __call__(self, x):
        return self._banded(x, self.window)
