"""Plain, correct implementations that share nothing with the library.

Each step that people get wrong is a method of its own, for `wrong_layers` to replace.
"""

import math
import numbers

import keras
import tensorflow as tf


def wide(x):
    return x if x.dtype == tf.float64 else tf.cast(x, tf.float32)


class LayerNorm(keras.Layer):
    def __init__(self, axis=-1, epsilon=1e-6, center=True, scale=True, **kwargs):
        super().__init__(**kwargs)
        self.axis, self.epsilon, self.center, self.scale = axis, epsilon, center, scale
        self.supports_masking = True
        self.check_epsilon()
        if not {center, scale} <= {True, False}:
            raise ValueError(f"`center` and `scale` must be booleans, not {center} and {scale}.")

    def check_epsilon(self):
        if not 0 <= self.epsilon < math.inf:
            raise ValueError(f"`epsilon` must be finite and at least 0, not {self.epsilon}.")

    def build(self, shape):
        given, rank = keras.tree.flatten(self.axis), len(shape)
        valid = [a for a in given if isinstance(a, numbers.Real) and a in range(-rank, rank)]
        self.axes = sorted({int(a) % rank for a in valid})
        if not given or len(self.axes) < len(given):
            raise ValueError(f"`axis` must name distinct axes of {shape}, not {self.axis}.")
        self.spread = [shape[a] if a in self.axes else 1 for a in range(rank)]
        self.create_weights([shape[a] for a in self.axes])

    def create_weights(self, shape):
        self.gamma = self.add_weight(shape, "ones", name="gamma") if self.scale else None
        self.beta = self.add_weight(shape, "zeros", name="beta") if self.center else None

    def call(self, inputs, mask=None):
        if mask is not None:
            self.check_mask(inputs.shape, mask.shape)
        x = self.widen(inputs)
        y = self.standardize(x, self.real(x, mask))
        if self.scale:
            y *= tf.reshape(tf.cast(self.gamma, y.dtype), self.spread)
        if self.center:
            y += tf.reshape(tf.cast(self.beta, y.dtype), self.spread)
        return tf.cast(y, self.compute_dtype)

    def check_mask(self, shape, mask):
        if len(mask) > len(shape) or any(
            None not in (m, n) and m not in (1, n) for m, n in zip(mask, shape, strict=False)
        ):
            raise ValueError(f"`mask` must match the leading axes of {shape}, not {mask}.")
        fits_both = len(mask) > 1 and mask[1:] == shape[2:] and 1 not in mask[1:]
        if fits_both and 1 in self.axes and keras.config.image_data_format() == "channels_first":
            raise ValueError("`mask` could be of either layout.")

    def widen(self, inputs):
        return wide(inputs)

    def real(self, x, mask):
        if mask is None:
            return tf.ones_like(x)
        spread = (..., *[None] * (x.shape.rank - len(mask.shape)))
        return tf.ones_like(x) * tf.cast(mask, x.dtype)[spread]

    def mean(self, x, real):
        count = tf.reduce_sum(real, self.axes, keepdims=True)
        return tf.reduce_sum(x * real, self.axes, keepdims=True) / tf.maximum(count, 1)

    def centered(self, x, real):
        roughly = x - self.mean(x, real)
        return roughly - self.mean(roughly, real)

    def standardize(self, x, real):
        centered = self.centered(x, real)
        return centered / self.deviation(self.mean(centered**2, real))

    def deviation(self, variance):
        return tf.sqrt(variance + self.epsilon)

    def compute_output_shape(self, shape):
        return shape

    def get_config(self):
        names = ("axis", "epsilon", "center", "scale")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


class ShakeShake(keras.Layer):
    def __init__(self, *, forward="shake", backward="shake", per_example=True, seed=None, **kwargs):
        super().__init__(**kwargs)
        self.forward, self.backward = forward.lower(), backward.lower()
        self.per_example, self.seed = per_example, None if seed is None else int(seed)
        self.generator = keras.random.SeedGenerator(self.seed)
        self.supports_masking = True

    def next_seed(self):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.random.fold_in(tf.cast(self.generator.next(), tf.int32), replica)

    def seeds(self):
        return self.next_seed(), self.next_seed()

    def unnormalized(self, shape, seed):
        return -tf.math.log(tf.random.stateless_uniform(shape, seed, minval=1e-30))

    def mixing_weights(self, mode, stacked, seed):
        shape = [stacked.shape[0], tf.shape(stacked)[1] if self.per_example else 1]
        drawn = tf.ones(shape) if mode == "even" else self.unnormalized(shape, seed)
        weights = tf.cast(drawn, stacked.dtype)
        weights /= tf.reduce_sum(weights, 0)
        return weights[(..., *[None] * (stacked.shape.rank - 2))]

    def call(self, inputs, training=False):
        stacked = tf.stack(inputs)
        if not training:
            return tf.reduce_mean(stacked, 0)
        first, second = self.seeds()
        alpha = beta = self.mixing_weights(self.forward, stacked, first)
        if self.backward != "keep":
            beta = self.mixing_weights(self.backward, stacked, second)
        return tf.reduce_sum(beta * stacked + tf.stop_gradient((alpha - beta) * stacked), 0)

    def compute_mask(self, inputs, masks):
        return None if masks[0] is None else tf.reduce_all(masks, 0)


class RunningMean(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, inputs, mask=None):
        x = wide(inputs)
        real = tf.ones_like(x) * (1 if mask is None else tf.cast(mask, x.dtype)[..., None])
        return tf.cast(self.average(x, real), self.compute_dtype)

    def average(self, x, real):
        return tf.cumsum(x * real, 1) / tf.maximum(tf.cumsum(real, 1), 1)


class Center(keras.Layer):
    def __init__(self, momentum=0.9, **kwargs):
        super().__init__(**kwargs)
        self.momentum = momentum

    def build(self, shape):
        self.average = self.add_weight(
            shape[1:], "zeros", name="average", trainable=False, aggregation="mean", autocast=False
        )

    def call(self, inputs, training=False):
        x = wide(inputs)
        if not training:
            return tf.cast(x - self.average, self.compute_dtype)
        self.average.assign(self.updated(tf.reduce_mean(x, 0)))
        return tf.cast(x - tf.reduce_mean(x, 0), self.compute_dtype)

    def updated(self, mean):
        return self.momentum * self.average + (1 - self.momentum) * mean


def two_layer_loss(x, w1, b1, w2, b2, t):
    return tf.reduce_sum((tf.sigmoid((x @ w1 + b1) @ w2 + b2) - t) ** 2) / 2


class Attend(keras.Layer):
    def call(self, inputs, logits):
        weights = self.softmax(logits)
        return [inputs * weights, weights]

    def softmax(self, logits):
        return tf.nn.softmax(logits)

    def compute_mask(self, inputs, mask):
        return [mask, mask]


class SummedEmbedding(keras.Layer):
    initializer = "glorot_uniform"

    def build(self, shape):
        self.table = self.add_weight((4, 8), self.initializer, name="table")

    def call(self, inputs):
        return tf.cumsum(tf.gather(self.table, inputs), 1)


class Jitter(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.generator = keras.random.SeedGenerator()

    def call(self, inputs, training=False):
        return inputs + self.noise(inputs) if training else inputs

    def noise(self, x):
        return keras.random.normal(tf.shape(x), dtype=x.dtype, seed=self.generator)


class Rotary(keras.Layer):
    def call(self, inputs, start_index=0):
        x, y = tf.unstack(wide(inputs), axis=-1)
        angles = tf.cast(start_index + tf.range(tf.shape(inputs)[1]), x.dtype)
        cos, sin = tf.cos(angles), tf.sin(angles)
        return tf.cast(tf.stack([x * cos - y * sin, x * sin + y * cos], -1), self.compute_dtype)


def softplus(x):
    return tf.nn.softplus(x)
