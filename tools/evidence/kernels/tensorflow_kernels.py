"""Model-written TensorFlow test subjects: plain formulas, right twins and subtly wrong kernels."""

import keras
import tensorflow as tf


def _wide(x):
    return tf.cast(x, tf.float64 if x.dtype == tf.float64 else tf.float32)


def soft_cross_entropy_plain(logits, targets):
    return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), -1)


def soft_cross_entropy_right(logits, targets):
    @tf.custom_gradient
    def fused(z, t):
        log_p = tf.nn.log_softmax(z)

        def backward(grad):
            grad, mass = grad[..., None], tf.reduce_sum(t, -1, keepdims=True)
            return grad * (tf.exp(log_p) * mass - t), -grad * log_p

        return -tf.reduce_sum(t * log_p, -1), backward

    return tf.cast(fused(_wide(logits), _wide(targets)), logits.dtype)


def soft_cross_entropy_wrong(logits, targets):
    @tf.custom_gradient
    def fused(z, t):
        log_p = tf.nn.log_softmax(z)

        def backward(grad):
            grad = grad[..., None]
            return grad * (tf.exp(log_p) - t), -grad * log_p

        return -tf.reduce_sum(t * log_p, -1), backward

    return tf.cast(fused(_wide(logits), _wide(targets)), logits.dtype)


def softcap_plain(x, cap=30.0):
    return cap * tf.tanh(x / cap)


def softcap_right(x, cap=30.0):
    @tf.custom_gradient
    def fused(z):
        t = tf.tanh(z / cap)
        return cap * t, lambda grad: grad * (1 - t * t)

    return tf.cast(fused(_wide(x)), x.dtype)


def softcap_wrong(x, cap=30.0):
    @tf.custom_gradient
    def fused(z):
        t = tf.tanh(z / cap)
        return cap * t, lambda grad: grad * (1 - tf.square(tf.tanh(t)))

    return tf.cast(fused(_wide(x)), x.dtype)


class _MaxPool(keras.layers.Layer):
    def __init__(self, size=2, **kwargs):
        super().__init__(**kwargs)
        self.size = size

    def _pool(self, x, fill):
        batch, time, channels = tf.unstack(tf.shape(x))
        extra = -time % self.size
        padded = tf.concat([x, tf.fill([batch, extra, channels], tf.cast(fill, x.dtype))], 1)
        windows = tf.reshape(padded, [batch, (time + extra) // self.size, self.size, channels])
        return tf.reduce_max(windows, 2)


class MaxPoolPlain(_MaxPool):
    def call(self, x):
        windows = tf.range(tf.shape(x)[1]) // self.size
        pooled = tf.math.unsorted_segment_max(tf.transpose(x, [1, 0, 2]), windows, windows[-1] + 1)
        return tf.transpose(pooled, [1, 0, 2])


class MaxPoolRight(_MaxPool):
    def call(self, x):
        return self._pool(x, float("-inf"))


class MaxPoolWrong(_MaxPool):
    def call(self, x):
        return self._pool(x, 0.0)


class _ScaleNorm(keras.layers.Layer):
    def __init__(self, eps=1e-3, **kwargs):
        super().__init__(**kwargs)
        self.eps = eps

    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=(shape[-1],), initializer="ones")

    def _scale(self, x, squares):
        scale = tf.math.rsqrt(tf.reduce_sum(squares, -1, keepdims=True) + self.eps)
        return tf.cast(_wide(x) * scale * tf.cast(self.gain, scale.dtype), x.dtype)


class ScaleNormPlain(_ScaleNorm):
    def call(self, x):
        length = tf.sqrt(tf.reduce_sum(x * x, -1, keepdims=True) + self.eps)
        return x / length * tf.cast(self.gain, x.dtype)


class ScaleNormRight(_ScaleNorm):
    def call(self, x):
        wide = _wide(x)
        return tf.cast(self._scale(wide, tf.square(wide)), x.dtype)


class ScaleNormWrong(_ScaleNorm):
    def call(self, x):
        return self._scale(x, _wide(tf.square(x)))
