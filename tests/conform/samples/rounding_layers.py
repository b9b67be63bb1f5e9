"""Right layers that round as cuDNN may, and wrong ones that could hide behind that."""

import keras
import numpy as np
import plain_layers as plain
import tensorflow as tf


class Fourier(keras.Layer):
    """A causal convolution of three taps, by a transform of the whole sequence."""

    def build(self, shape):
        self.kernel = self.add_weight((3, shape[-1], 2), "glorot_uniform", name="kernel")

    def call(self, inputs):
        return self.convolved(inputs, tf.convert_to_tensor(self.kernel))

    def convolved(self, x, kernel):
        length = [x.shape[1] + 5]
        signal = tf.signal.rfft(tf.transpose(x, [0, 2, 1]), length)
        taps = tf.signal.rfft(tf.transpose(kernel[::-1], [1, 2, 0]), length)
        y = tf.signal.irfft(tf.reduce_sum(signal[:, :, None] * taps, 1), length)
        return tf.transpose(y[..., : x.shape[1]], [0, 2, 1])


class Winograd(Fourier):
    """Four outputs at a time, from the values of two polynomials at six points."""

    def convolved(self, x, kernel):
        powers = np.vander([0, 1, -1, 2, -2, 0.5], increasing=True)
        spread, taps, gather = (
            tf.constant(matrix, x.dtype)
            for matrix in (np.linalg.inv(powers).T, powers[:, :3], powers[:, :4].T)
        )
        tiles = tf.signal.frame(tf.pad(x, [(0, 0), (2, 3), (0, 0)]), 6, 4, axis=1)
        tiles, kernel = spread @ tiles, tf.einsum("pk,kio->pio", taps, kernel)
        y = gather @ tf.einsum("btpi,pio->btpo", tiles, kernel)
        return tf.reshape(y, [len(x), -1, 2])[:, : x.shape[1]]


class OnlyInFloat32(Fourier):
    def convolved(self, x, kernel):
        y = super().convolved(tf.cast(x, tf.float32), tf.cast(kernel, tf.float32))
        return tf.cast(y, x.dtype)


class FaintLeak(Fourier):
    def convolved(self, x, kernel):
        return super().convolved(x, kernel) + 1e-9 * x[:, -1:, :1]


class BoundedLeak(Fourier):
    def convolved(self, x, kernel):
        return super().convolved(x, kernel) + 2e-5 * tf.tanh(x[:, -1:, :1])


class LeakOnlyInFloat32(Fourier):
    def convolved(self, x, kernel):
        return super().convolved(x, kernel) + 1e-3 * (x.dtype == tf.float32) * x[:, -1:, :1]


class FaintLeakWithoutFloat64(Fourier):
    def convolved(self, x, kernel):
        narrow, kernel = tf.cast(x, tf.float32), tf.cast(kernel, tf.float32)
        y = tf.nn.conv1d(tf.pad(narrow, [(0, 0), (2, 0), (0, 0)]), kernel, 1, "VALID")
        return tf.cast(y + 1e-9 * narrow[:, -1:, :1], x.dtype)


def in_last_bits(x):
    """As a sum in another order would, it gives other last bits at each call."""
    steps = tf.cast(tf.random.uniform(tf.shape(x), -2, 3, tf.int32), x.dtype)
    return x * (1 + steps * np.finfo(x.dtype.as_numpy_dtype if x.dtype.size > 2 else "f").eps)


@tf.custom_gradient
def with_unsteady_gradient(x):
    return tf.identity(x), in_last_bits


class UnsteadyGradient(plain.Jitter):
    def __init__(self, seed=None, **kwargs):
        super().__init__(**kwargs)
        self.generator = keras.random.SeedGenerator(seed)

    def call(self, inputs, training=False):
        return with_unsteady_gradient(super().call(inputs, training))


class StaleBehindAnUnsteadyGradient(UnsteadyGradient):
    def noise(self, x):
        return np.random.normal(size=x.shape).astype(self.compute_dtype)  # A trace keeps it.


class FaintNoise(plain.Jitter):
    def noise(self, x):
        return 5e-7 * super().noise(x)
