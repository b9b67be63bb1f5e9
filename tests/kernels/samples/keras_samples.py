"""Keras layers for any backend."""

import keras
from keras import ops


class RunningMean(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def counts(self, real):
        return ops.maximum(ops.cumsum(real, 1), 1)

    def call(self, inputs, mask=None):
        x = ops.cast(inputs, self.variable_dtype)
        real = ops.ones_like(x) if mask is None else ops.cast(mask, x.dtype)[..., None]
        sums = ops.cumsum(ops.where(real > 0, x, 0), 1)
        return ops.cast(sums / self.counts(real), self.compute_dtype)


class CountsPadding(RunningMean):
    def counts(self, real):
        return super().counts(ops.ones_like(real))


class NoisyNorm(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm = keras.layers.BatchNormalization(dtype=self.dtype_policy)
        self.dropout = keras.layers.Dropout(0.5, dtype=self.dtype_policy)

    def build(self, input_shape):
        self.norm.build(input_shape)

    def call(self, inputs, training=False):
        return self.dropout(self.norm(inputs, training=training), training=training)
