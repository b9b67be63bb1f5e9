"""Mistakes that people really make, each with the spec it breaks and the check that shows it."""

import keras
import numpy as np
import plain_layers as plain
import tensorflow as tf

import layers_lib as ll

MISTAKES = []


def caught_by(check, spec, *, saying):
    def register(target):
        MISTAKES.append((target, spec, check, saying))
        return target

    return register


@caught_by("signature", "LayerNorm", saying="`epsilon` has the default 0.001")
class KerasDefault(plain.LayerNorm):
    def __init__(self, axis=-1, epsilon=1e-3, center=True, scale=True, **kwargs):
        super().__init__(axis, epsilon, center, scale, **kwargs)


@caught_by("signature", "LayerNorm", saying="`center` must be positional argument 3")
class SwappedArguments(plain.LayerNorm):
    def __init__(self, axis=-1, epsilon=1e-6, scale=True, center=True, **kwargs):
        super().__init__(axis, epsilon, center, scale, **kwargs)


@caught_by("examples", "layer_norm", saying="'list' object has no attribute")
def takes_only_tensors(x, gamma=None, beta=None, *, axis=-1, epsilon=1e-6):
    return ll.layer_norm(tf.cast(x, x.dtype), gamma, beta, axis=axis, epsilon=epsilon)


@caught_by("raises", "LayerNorm", saying="It raises no ValueError")
class LetsNanThrough(plain.LayerNorm):
    def check_epsilon(self):
        if self.epsilon < 0:
            raise ValueError("`epsilon` is negative.")


@caught_by("raises", "LayerNorm", saying="The message names none of ['epsilon']")
class UnhelpfulError(plain.LayerNorm):
    def check_epsilon(self):
        if not self.epsilon >= 0:
            raise ValueError("Invalid argument.")


@caught_by("raises", "ConvBlock", saying="It refuses what the spec accepts")
class RefusesEveryOtherNormWhenCausal(ll.ConvBlock):
    def build(self, input_shape):
        super().build(input_shape)
        if self.padding == "causal" and isinstance(self.layers[-1], keras.layers.Lambda):
            raise ValueError("A causal block needs a known `norm`.")


@caught_by("weights", "LayerNorm", saying="The initial gamma")
class ForgetsInitializer(plain.LayerNorm):
    def create_weights(self, shape):
        self.gamma = self.add_weight(shape, name="gamma") if self.scale else None
        self.beta = self.add_weight(shape, "zeros", name="beta") if self.center else None


@caught_by("reference", "LayerNorm", saying="The output")
class EpsilonOutsideRoot(plain.LayerNorm):
    def deviation(self, variance):
        return tf.sqrt(variance) + self.epsilon


@caught_by("reference", "LayerNorm", saying="is nan")
class OnlyNan(plain.LayerNorm):
    def deviation(self, variance):
        return variance * float("nan")


@caught_by("reference", "LayerNorm", saying="The output")
class SwappedWeights(plain.LayerNorm):
    def create_weights(self, shape):
        self.beta = self.add_weight(shape, "zeros", name="beta") if self.center else None
        self.gamma = self.add_weight(shape, "ones", name="gamma") if self.scale else None


@caught_by("reference", "Center", saying="After the call, weight average")
class PyTorchMomentum(plain.Center):
    def updated(self, mean):
        return (1 - self.momentum) * self.average + self.momentum * mean


@caught_by("gradients", "LayerNorm", saying="The gradient for inputs")
class DetachedVariance(plain.LayerNorm):
    def deviation(self, variance):
        return super().deviation(tf.stop_gradient(variance))


@caught_by("execution", "LayerNorm", saying="In a graph")
class CallsNumpy(plain.LayerNorm):
    def real(self, x, mask):
        return tf.constant(super().real(x, mask).numpy())


@caught_by("execution", "LayerNorm", saying="As traced for a GPU")
class WrongOnlyOnAGpu(plain.LayerNorm):
    def deviation(self, variance):
        is_tuned = "GPU" in variance.device
        return super().deviation(tf.stop_gradient(variance) if is_tuned else variance)


@caught_by("execution", "LayerNorm", saying="Under XLA")
class HostOnlyOp(plain.LayerNorm):
    def real(self, x, mask):
        real = super().real(x, mask)
        return tf.ensure_shape(tf.numpy_function(abs, [real], real.dtype), real.shape)


@caught_by("second_order", "LayerNorm", saying="The second-order gradient")
class SavedStatistics(plain.LayerNorm):
    def standardize(self, x, real):
        @tf.custom_gradient
        def forward(x):
            centered = self.centered(x, real)
            deviation = tf.stop_gradient(self.deviation(self.mean(centered**2, real)))
            y = centered / deviation

            def backward(dy):
                return (dy - real * (self.mean(dy, real) + y * self.mean(dy * y, real))) / deviation

            return y, backward

        return forward(x)


@caught_by("hard_inputs", "LayerNorm", saying="The output")
class OnePassVariance(plain.LayerNorm):
    def standardize(self, x, real):
        x = tf.cast(x, tf.float64) if self.compute_dtype == "float64" else x
        mean = self.mean(x, real)
        return (x - mean) / self.deviation(tf.nn.relu(self.mean(x * x, real) - mean * mean))


@caught_by("hard_inputs", "LayerNorm", saying="not finite")
class SquaresTheStandardDeviation(plain.LayerNorm):
    def deviation(self, variance):
        return super().deviation((variance**0.5) ** 2)


@caught_by("large_inputs", "RunningMean", saying="The output")
class DropsLastChunk(plain.RunningMean):
    def average(self, x, real):
        size = tf.shape(x)[0]
        done = tf.range(size) < tf.where(size > 1024, size // 1024 * 1024, size)
        return tf.where(done[:, None, None], super().average(x, real), 0)


@caught_by("large_inputs", "RunningMean", saying="Under XLA")
class DropsLastCompiledChunk(DropsLastChunk):
    def average(self, x, real):
        is_compiled = tf.__internal__.get_enclosing_xla_context() is not None
        return (DropsLastChunk if is_compiled else plain.RunningMean).average(self, x, real)


@caught_by("precision", "LayerNorm", saying="In float64")
class AlwaysFloat32(plain.LayerNorm):
    def widen(self, inputs):
        return tf.cast(inputs, tf.float32)


@caught_by("precision", "LayerNorm", saying="In mixed_float16")
class HalfPrecisionStatistics(plain.LayerNorm):
    def widen(self, inputs):
        return inputs


@caught_by("shapes", "LayerNorm", saying="Traced for")
class StaticShape(plain.LayerNorm):
    def real(self, x, mask):
        return super().real(tf.ones(x.shape, x.dtype), mask)


@caught_by("shapes", "LayerNorm", saying="is not finite")
class DividesByTheBatch(plain.LayerNorm):
    def call(self, inputs, mask=None):
        penalty = 0.0 * sum(map(tf.reduce_sum, self.weights))
        return super().call(inputs, mask) + penalty / tf.cast(tf.shape(inputs)[0], "float32")


@caught_by("shapes", "RunningMean", saying="gives the shapes")
class PooledOutputShape(plain.RunningMean):
    def compute_output_shape(self, shape):
        return (shape[0], shape[2])


@caught_by("masks", "RunningMean", saying="The output")
class SoftMask(plain.RunningMean):
    def average(self, x, real):
        return super().average(x, real + 1e-9)


@caught_by("causality", "RunningMean", saying="The output")
class StabilizedOverTime(plain.RunningMean):
    def average(self, x, real):
        shift = tf.reduce_mean(x, 1, keepdims=True)
        return super().average(x - shift, real) + shift


@caught_by("causality", "RunningMean", saying="The output")
class StabilizedOverTheBatch(plain.RunningMean):
    def average(self, x, real):
        shift = tf.reduce_mean(x[:, :1], 0)
        return super().average(x - shift, real) + shift


@caught_by("decoding", "Conv", saying="In uneven chunks: The output")
class RemembersOneStepOfAChunk(ll.Conv):
    def step(self, x, state, *, mask=None):
        y, after = super().step(x, state, mask=mask)
        return y, tf.concat([state, after[:, -1:]], axis=1)[:, 1:]


@caught_by("decoding", "Conv", saying="The state")
class KeepsEveryInput(ll.Conv):
    def step(self, x, state, *, mask=None):
        reach = self.initial_state(1).shape[1]
        y, _ = super().step(x, state[:, state.shape[1] - reach :], mask=mask)
        return y, tf.concat([state, x], axis=1)


@caught_by("randomness", "ShakeShake", saying="is not the declared one")
class NormalizedUniforms(plain.ShakeShake):
    def unnormalized(self, shape, seed):
        return tf.random.stateless_uniform(shape, seed)


@caught_by("randomness", "ShakeShake", saying="the dependence between")
class OneSeedForBothPasses(plain.ShakeShake):
    def seeds(self):
        return [self.next_seed()] * 2


@caught_by("randomness", "ShakeShake", saying="is not the declared one")
class SameNoiseEveryCall(plain.ShakeShake):
    def seeds(self):
        return [self.seed or 1, 0], [self.seed or 1, 1]


@caught_by("saving", "LayerNorm", saying="`epsilon` is 1e-06")
class ForgetfulConfig(plain.LayerNorm):
    def get_config(self):
        return {name: value for name, value in super().get_config().items() if name != "epsilon"}


@caught_by("litert", "RunningMean", saying="ConverterError")
class OpThatLiteRtLacks(plain.RunningMean):
    def average(self, x, real):
        def total(values):
            return tf.exp(tf.math.cumulative_logsumexp(tf.math.log(values + 1e-30), 1))

        difference = total(tf.nn.relu(x) * real) - total(tf.nn.relu(-x) * real)
        return difference / tf.maximum(tf.cumsum(real, 1), 1)


@caught_by("replicas", "ShakeShake", saying="Both replicas draw the same noise")
class MirroredNoise(plain.ShakeShake):
    def next_seed(self):
        return tf.cast(self.generator.next(), tf.int32)


@caught_by("replicas", "Center", saying="average")
class UnaggregatedState(plain.Center):
    def build(self, shape):
        self.average = self.add_weight(shape[1:], "zeros", name="average", trainable=False)


@caught_by("laws", "recompute_grad", saying="At step")
def stock_recomputation(fn):
    return lambda x, **kwargs: keras.remat(lambda x: fn(x, **kwargs))(x)


@caught_by("laws", "recompute_grad", saying="No block runs a second time")
def recomputes_nothing(fn):
    return fn


@caught_by("hard_inputs", "Attend", saying="is nan")
class UnstabilizedSoftmax(plain.Attend):
    def softmax(self, logits):
        return tf.exp(logits) / tf.reduce_sum(tf.exp(logits), -1, keepdims=True)


@caught_by("masks", "Attend", saying="The mask of output 1")
class MasksOnlyTheFirstOutput(plain.Attend):
    def compute_mask(self, inputs, mask):
        return [mask, None]


@caught_by("weights", "SummedEmbedding", saying="another distribution")
class OneSidedInitializer(plain.SummedEmbedding):
    @property
    def initializer(self):
        return keras.initializers.RandomUniform(0, 0.7)


@caught_by("causality", "SummedEmbedding", saying="The output")
class SumsTheFuture(plain.SummedEmbedding):
    def call(self, inputs):
        return tf.cumsum(tf.gather(self.table, inputs), 1, reverse=True)


@caught_by("randomness", "Jitter", saying="the extremes")
class TruncatedNoise(plain.Jitter):
    def noise(self, x):
        return keras.random.truncated_normal(tf.shape(x), dtype=x.dtype, seed=self.generator)


@caught_by("reference", "Jitter", saying="does not repeat")
class NumpyNoise(plain.Jitter):
    def noise(self, x):
        return np.random.normal(size=x.shape).astype(self.compute_dtype)


@caught_by("reference", "Jitter", saying="The output")
class NoisyAtInference(plain.Jitter):
    def call(self, inputs):
        return inputs + self.noise(inputs)


@caught_by("hard_inputs", "LayerNorm", saying="not finite")
class DividesByZeroOnConstantRows(plain.LayerNorm):
    def deviation(self, variance):
        return tf.sqrt(tf.where(variance > 0, variance + self.epsilon, 0))


@caught_by("shapes", "Center", saying="Give it an `input_spec`")
class TilesItsWeights(plain.Center):
    def call(self, inputs, training=False):
        rows = tf.reshape(inputs, [-1, self.average.shape[0]])
        return tf.reshape(super().call(rows, training), tf.shape(inputs))


@caught_by("shapes", "Jitter", saying="Traced for")
class NoiseOfStaticShape(plain.Jitter):
    def noise(self, x):
        return keras.random.normal(x.shape, dtype=x.dtype, seed=self.generator)


@caught_by("precision", "Jitter", saying="In float64")
class Float32Noise(plain.Jitter):
    def noise(self, x):
        return keras.random.normal(tf.shape(x), seed=self.generator)


@caught_by("gradients", "Jitter", saying="The gradient")
class DetachedInTraining(plain.Jitter):
    def call(self, inputs, training=False):
        return tf.stop_gradient(inputs + self.noise(inputs)) if training else inputs


@caught_by("saving", "Center", saying="Include `super().get_config()`")
class ConfigWithoutItsBase(plain.Center):
    def get_config(self):
        return {"momentum": self.momentum}


@caught_by("litert", "RunningMean", saying="PyFunc")
class ReadsItsMaskOnTheHost(plain.RunningMean):
    def call(self, inputs, mask=None):
        if mask is not None:
            mask = tf.ensure_shape(tf.numpy_function(np.copy, [mask], tf.bool), mask.shape)
        return super().call(inputs, mask)


@caught_by("hard_inputs", "softplus", saying="The gradient")
def softplus_with_two_kinks(x):
    return tf.nn.relu(x) + tf.math.log1p(tf.exp(-tf.abs(x)))


class CountsPadding(keras.Layer):
    def call(self, inputs, mask=None):
        real = 1 if mask is None else tf.cast(mask, inputs.dtype)[..., None]
        return tf.reduce_mean(inputs * real, 1)


@caught_by("large_inputs", "LayerNorm", saying="The output")
class SumsOneBlockOfFeatures(plain.LayerNorm):
    def real(self, x, mask):
        return super().real(x, mask) * tf.cast(tf.range(x.shape[-1]) < 256, x.dtype)


@caught_by("reference", "Rotary", saying="The output")
class IgnoresStartIndex(plain.Rotary):
    def call(self, inputs, start_index=0):
        return super().call(inputs)
