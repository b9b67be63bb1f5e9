"""The right values of the losses."""

import numpy as np
import tensorflow as tf

from tests.t2t.hooks import calls, corrects


@calls("FactoredTensor")
def multiplied_out(recipe, a, b):
    return recipe(a, b).to_tensor()


@corrects("smoothing_cross_entropy")
def smoothing_cross_entropy(variables, logits, labels, vocab_size, confidence, gaussian=False):
    gaps = np.arange(vocab_size) - np.asarray(labels)[..., None]
    if gaussian and confidence > 0:
        targets = np.exp(-0.5 * (gaps / confidence) ** 2)
        targets /= targets.sum(-1, keepdims=True)
    else:
        targets = np.where(gaps == 0, confidence, (1 - confidence) / (vocab_size - 1))
    entropy = -(targets * np.log(np.where(targets > 0, targets, 1))).sum(-1)
    return tf.nn.softmax_cross_entropy_with_logits(np.float32(targets), logits) - entropy


def _summed(pair, reduce_sum):
    return [tf.reduce_sum(part) for part in pair] if reduce_sum else pair


@corrects("padded_cross_entropy")
def padded_cross_entropy(
    variables,
    logits,
    labels,
    label_smoothing,
    weights_fn=lambda labels: np.float32(labels != 0),
    reduce_sum=True,
    cutoff=0.0,
    gaussian=False,
):
    if not tf.is_tensor(logits):
        logits = logits.a @ tf.transpose(logits.b)
    elif logits.shape.rank == 2:
        labels = tf.reshape(labels, [-1])
    else:
        sizes = np.maximum(logits.shape[:-1], labels.shape)
        logits = tf.pad(logits, [*((0, n) for n in sizes - logits.shape[:-1]), (0, 0)])
        labels = tf.pad(labels, [(0, n) for n in sizes - labels.shape])
    nats = smoothing_cross_entropy(
        {}, logits, labels, logits.shape[-1], 1 - label_smoothing, gaussian
    )
    weights = weights_fn(labels)
    return _summed([(tf.nn.relu(nats - cutoff) if cutoff else nats) * weights, weights], reduce_sum)


@corrects("discretized_mix_logistic_loss")
def discretized_mix_logistic_loss(variables, pred, labels):
    """The difference of two logistic distribution functions, in float64 and in the nearer tail."""
    count = pred.shape[-1] // 10
    logits, *parts = tf.split(tf.cast(pred, tf.float64), [count, *[3 * count] * 3], -1)
    means, log_scales, mixing = (tf.reshape(part, [*logits.shape, 3]) for part in parts)
    levels = np.round((np.float64(labels) + 1) * 127.5)[..., None, :]
    x, mixing = levels / 127.5 - 1, tf.tanh(mixing)
    to_green = mixing[..., 0] * x[..., 0]
    to_blue = mixing[..., 1] * x[..., 0] + mixing[..., 2] * x[..., 1]
    gap = x - means - tf.stack([tf.zeros_like(to_green), to_green, to_blue], -1)
    scale = tf.exp(tf.maximum(log_scales, -7))
    low, high = (gap - 1 / 255) / scale, (gap + 1 / 255) / scale
    log_cdf = tf.math.log_sigmoid
    near, far = tf.where(gap > 0, -low, high), tf.where(gap > 0, -high, low)
    inner = log_cdf(near) + tf.math.log(-tf.math.expm1(log_cdf(far) - log_cdf(near)))
    each = tf.where(levels == 0, log_cdf(high), tf.where(levels == 255, log_cdf(-low), inner))
    mixed = tf.reduce_logsumexp(tf.reduce_sum(each, -1) + tf.nn.log_softmax(logits), -1)
    return tf.cast(-mixed, tf.float32)


@corrects("dml_loss")
def dml_loss(variables, pred, labels, reduce_sum=True):
    nats = discretized_mix_logistic_loss({}, pred, np.float64(labels) / 127.5 - 1)
    return _summed([nats / 3, tf.ones_like(nats)], reduce_sum)
