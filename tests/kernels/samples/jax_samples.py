"""JAX kernels and modules with the faults that bug reports show, beside plain and right ones."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def plain_rms(x, gain):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * gain


def scale_of(x):
    return jax.lax.rsqrt(jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True) + 1e-6)


def with_backward(mean=lambda terms: terms.mean(-1, keepdims=True), kept=lambda scale: scale):
    @jax.custom_vjp
    def rms(x, gain):
        return forward(x, gain)[0]

    def forward(x, gain):
        scale = scale_of(x)
        return (x * scale * gain).astype(x.dtype), (x, gain, kept(scale))

    def backward(saved, incoming):
        x, gain, scale = saved
        unit, scaled = x * scale, incoming.astype(scale.dtype) * gain
        for_x = scale * (scaled - unit * mean(scaled * unit))
        return for_x.astype(x.dtype), (incoming * unit).sum(0).astype(gain.dtype)

    rms.defvjp(forward, backward)
    return rms


fused_rms = with_backward()
forgets_a_term = with_backward(mean=lambda terms: 0.0)
detaches_what_it_saves = with_backward(kept=jax.lax.stop_gradient)


def squares_in_16_bits(x, gain):
    return plain_rms(x, gain)


def accumulates_in_16_bits(x, gain):
    def add(total, column):
        return total + column * column, None

    total = jax.lax.scan(add, jnp.zeros(len(x), x.dtype), x.T)[0].astype(jnp.float32)
    return (x * jax.lax.rsqrt(total[:, None] / x.shape[-1] + 1e-6) * gain).astype(x.dtype)


def branches_on_a_value(x, gain):
    return fused_rms(x, gain) if x.any() else x


def wrong_under_vmap(x, gain):
    first_only = jax.custom_batching.custom_vmap(lambda x: jnp.ones((), x.dtype))
    first_only.def_vmap(lambda size, _, x: (1 + jnp.arange(size, dtype=x.dtype), True))
    return fused_rms(x, gain) * first_only(jax.lax.stop_gradient(x))


def donates_its_input(x, gain):
    return jax.jit(fused_rms, donate_argnums=0)(x, gain)


def numpy_rms(x, gain):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * gain


class NoisyDense(nnx.Module):
    def __init__(self, depth, *, rngs):
        self.dense = nnx.Linear(depth, 3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.dense(x))


class StaleNoise(NoisyDense):
    def __call__(self, x):
        keep = jax.random.bernoulli(jax.random.key(0), 0.5, (len(x), 3))
        return self.dense(x) * (1 if self.dropout.deterministic else 2 * keep)


class Gain(eqx.Module):
    gain: jax.Array
    shift: jax.Array

    def __init__(self, depth, *, key):
        self.gain, self.shift = jnp.ones(depth), jax.random.normal(key, ())

    def __call__(self, x):
        return x * self.gain + self.shift


class ForgetsItsShift(eqx.Module):
    gain: jax.Array
    shift: float = eqx.field(static=True)

    def __init__(self, depth, *, key):
        self.gain, self.shift = jnp.ones(depth), float(jax.random.normal(key, ()))

    def __call__(self, x):
        return x * self.gain + self.shift


class SquaredGain(Gain):
    def __call__(self, x):
        return x * self.gain**2 + self.shift


class Counting(eqx.Module):
    """Adds the number of its calls in training."""

    count: eqx.nn.StateIndex
    inference: bool

    def __init__(self):
        self.count, self.inference = eqx.nn.StateIndex(jnp.zeros(())), False

    def increment(self):
        return 0 if self.inference else 1

    def __call__(self, x, state):
        count = state.get(self.count)
        return x + count, state.set(self.count, count + self.increment())


class CountsTwice(Counting):
    def increment(self):
        return 2 * super().increment()
