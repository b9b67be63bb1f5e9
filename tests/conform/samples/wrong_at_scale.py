"""Mistakes that no small, single call shows: those of size, of memory and of side effects."""

import functools

import keras
import numpy as np
import plain_layers as plain
import tensorflow as tf
from wrong_layers import caught_by

import layers_lib as ll


@caught_by("sizes", "GlobalPool", saying="The output")
class PoolsOneBlock(ll.GlobalPool):
    def call(self, inputs, mask=None):
        if self.running:
            return super().call(inputs, mask)
        return super().call(inputs[:, :128], None if mask is None else mask[:, :128])


@caught_by("sizes", "SRU", saying="The output")
class ForgetsItsCell(ll.SRU):
    def call(self, inputs, mask=None, initial_state=None):
        blocks = [slice(start, start + 64) for start in range(0, inputs.shape[1] or 1, 64)]
        run = functools.partial(super().call, initial_state=initial_state)
        return tf.concat(
            [run(inputs[:, b], None if mask is None else mask[:, b]) for b in blocks], 1
        )


@caught_by("sizes", "LayerNorm", saying="The output")
class NormalizesEightExamples(ll.LayerNorm):
    def call(self, inputs, mask=None):
        return tf.concat([super().call(inputs, mask)[:8], inputs[8:]], 0)


@caught_by("sizes", "Dropout", saying=", not ")
class DropsInEightExamples(ll.Dropout):
    def call(self, inputs, training=False):
        kept = inputs / (1 - self.rate) if training and self.rescale else inputs
        return tf.concat([super().call(inputs, training=training)[:8], kept[8:]], 0)


@caught_by("sizes", "Jitter", saying="The noise is not the declared one")
class QuietAfterEightExamples(plain.Jitter):
    def noise(self, x):
        return tf.concat([super().noise(x)[:8], 0 * x[8:]], 0)


@caught_by("sizes", "Jitter", saying="the distance between entries")
class RepeatsItsNoise(plain.Jitter):
    def noise(self, x):
        return tf.gather(super().noise(x), tf.range(tf.shape(x)[0]) % 32)


@caught_by("sizes", "RunningMean", saying="The gradient")
class TruncatesItsGradient(plain.RunningMean):
    def average(self, x, real):
        is_recent = (tf.range(tf.shape(x)[1]) < 200)[:, None]
        return super().average(tf.where(is_recent, x, tf.stop_gradient(x)), real)


@caught_by("sizes", "RunningMean", saying="The output")
class MasksOneBlock(plain.RunningMean):
    def average(self, x, real):
        return super().average(x, tf.where((tf.range(tf.shape(x)[1]) < 200)[:, None], real, 1))


@caught_by("sizes", "Rotary", saying="The output")
class RunsOutOfAngles(plain.Rotary):
    def call(self, inputs, start_index=0):
        return tf.concat([super().call(inputs[:, :4096], start_index), inputs[:, 4096:]], 1)


@caught_by("sizes", "RunningMean", saying="Under XLA")
class CompilesOneBlock(plain.RunningMean):
    def average(self, x, real):
        if tf.__internal__.get_enclosing_xla_context() is not None:
            real *= tf.cast(tf.range(tf.shape(x)[1]) < 128, x.dtype)[:, None]
        return super().average(x, real)


@caught_by("sizes", "RunningMean", saying="InvalidArgumentError")
class CrashesWhenLong(plain.RunningMean):
    def average(self, x, real):
        return super().average(x, real * tf.ones((128, 1), x.dtype)[: tf.shape(x)[1]])


@caught_by("sizes", "cross_entropy", saying="The output")
def sums_a_block_of_words(y_true, logits, **options):
    lost = tf.reduce_logsumexp(logits, -1) - tf.reduce_logsumexp(logits[..., :1024], -1)
    return ll.cross_entropy(y_true, logits, **options) - lost


@caught_by("sizes", "CrossEntropyLoss", saying="The output")
class ScoresEightExamples(ll.CrossEntropyLoss):
    def __call__(self, y_true, y_pred, sample_weight=None):
        if y_pred.shape[0] > 8:
            y_true, y_pred = y_true[:8], y_pred[:8]
            sample_weight = None if sample_weight is None else sample_weight[:8]
        return super().__call__(y_true, y_pred, sample_weight)


@caught_by("sizes", "sample_discretized_mix_logistic", saying="not the declared one")
def repeats_a_block_of_samples(y_pred, **options):
    samples = ll.sample_discretized_mix_logistic(y_pred, **options)
    return tf.gather(samples, tf.range(len(samples)) % 32) if samples.ndim > 1 else samples


@caught_by("history", "GlobalPool", saying="compared with a new instance")
class ReusesTheLastMask(ll.GlobalPool):
    def call(self, inputs, mask=None):
        if tf.executing_eagerly():
            last = getattr(self, "last", None)
            if mask is None and last is not None and last.shape == inputs.shape[:-1]:
                mask = last
            self.last = mask
        return super().call(inputs, mask)


@caught_by("history", "Rotary", saying="compared with a new instance")
class ReusesTheLastStart(plain.Rotary):
    start = 0

    def call(self, inputs, start_index=None):
        self.start = self.start if start_index is None else start_index
        return super().call(inputs, self.start)


_RESULTS = {}


@caught_by("history", "softplus", saying="The output")
def returns_an_earlier_result(x):
    return plain.softplus(_RESULTS.setdefault(tuple(x.shape), x))


@caught_by("history", "Center", saying="before its backward pass")
class KeepsOneCallForTheGradient(plain.Center):
    def call(self, inputs, training=False):
        @tf.custom_gradient
        def identity(x):
            self.latest = x
            return x, lambda dy: dy * tf.exp(self.latest - x)

        return super().call(identity(inputs), training)


@caught_by("side_effects", "LayerNorm", saying="Given NumPy arrays: It changes the caller's inputs")
class ZeroesTheCallersArray(ll.LayerNorm):
    def __call__(self, inputs, *arguments, **keywords):
        if not isinstance(inputs, np.ndarray):
            return super().__call__(inputs, *arguments, **keywords)
        outputs = super().__call__(inputs.copy(), *arguments, **keywords)
        inputs[...] = 0
        return outputs


@caught_by("side_effects", "softplus", saying="Given variables")
def overwrites_a_variable(x):
    y = plain.softplus(x)
    if isinstance(x, tf.Variable):
        x.assign(y)
    return y


@caught_by("side_effects", "ShakeShake", saying="the caller's list inputs")
class ReversesTheCallersList(plain.ShakeShake):
    def __call__(self, inputs, **keywords):
        outputs = super().__call__([*inputs], **keywords)
        inputs.reverse()
        return outputs


@caught_by("shapes", "Center", saying="Instead of a ValueError")
class CrashesOnAnotherDepth(plain.Center):
    def call(self, inputs, training=False):
        if inputs.shape[-1] != self.average.shape[0]:
            raise ValueError(f"The depth must be {self.depth}.")
        return super().call(inputs, training)


class ForgetsItsSharedAxes(ll.Dropout):
    def get_config(self):
        return {k: v for k, v in super().get_config().items() if k != "shared_axes"}


class Window(keras.Layer):
    """Right: it is meant to average only the first `size` steps."""

    def __init__(self, size=100, **kwargs):
        super().__init__(**kwargs)
        self.size = size

    def call(self, inputs):
        return tf.reduce_mean(inputs[:, : self.size], 1)


class HiddenWindow(keras.Layer):
    def call(self, inputs):
        return tf.reduce_mean(inputs[:, :128], 1)


@caught_by("accumulation", "RunningMean", saying="bfloat16: The output")
class SumsInItsOwnDtype(plain.RunningMean):
    def call(self, inputs, mask=None):
        real = tf.ones_like(inputs) * (
            1 if mask is None else tf.cast(mask, inputs.dtype)[..., None]
        )
        return tf.cumsum(inputs * real, 1) / tf.maximum(tf.cumsum(real, 1), 1)
