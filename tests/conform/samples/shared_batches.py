"""Losses and norms on replicas: specs, and implementations that are right on one device."""

import keras
import numpy as np
import tensorflow as tf

import layers_lib as ll
from layers_lib.normalization._batch import BatchNormalization
from layers_specs import Layer, Loss, spec


class MeanOfMeans(ll.CrossEntropyLoss):
    """Each replica divides by its own count, as Keras's losses do."""

    def __call__(self, y_true, y_pred, sample_weight=None):
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        options = self.get_config() | {"reduction": None}
        each = ll.CrossEntropyLoss(**options)(y_true, y_pred, sample_weight)
        if self.reduction == "sum":
            return tf.reduce_sum(each)
        weights = tf.cast(self._score(y_true, y_pred)[1], each.dtype)
        if self.reduction == "mean_with_sample_weight" and sample_weight is not None:
            weights *= sample_weight
        return tf.math.divide_no_nan(tf.reduce_sum(each), tf.reduce_sum(weights) * replicas)


class OnlyTheValueIsPooled(MeanOfMeans):
    def __call__(self, *args, **kwargs):
        wrong = super().__call__(*args, **kwargs)
        return wrong + tf.stop_gradient(ll.CrossEntropyLoss.__call__(self, *args, **kwargs) - wrong)


class HeadAddsItsOwnMean(ll.CrossEntropyHead):
    def add_loss(self, loss):
        pass

    def call(self, inputs, labels=None, mask=None, *, sample_weight=None):
        outputs = super().call(inputs, labels, mask, sample_weight=sample_weight)
        count = tf.math.count_nonzero(outputs, dtype=outputs.dtype)
        keras.Layer.add_loss(self, tf.math.divide_no_nan(tf.reduce_sum(outputs), count))
        return outputs


class SynchronizedWithoutMasks(keras.layers.BatchNormalization):
    def __init__(self, **options):
        super().__init__(synchronized=True, **options)


class GradientStaysHome(BatchNormalization):
    """The statistics are constants to it."""

    def call(self, inputs, training=None, mask=None):
        own = tf.stop_gradient(inputs)
        slope = self.gamma / tf.sqrt(self.moving_variance)
        return super().call(own, training, mask) + (inputs - own) * slope


class StateStaysHome(BatchNormalization):
    def call(self, inputs, training=None, mask=None):
        before = tf.identity(self.moving_mean)
        outputs = super().call(inputs, training, mask)
        if training:
            own = tf.reduce_mean(inputs, range(inputs.ndim - 1))
            self.moving_mean.assign(0.99 * before + 0.01 * own)
        return outputs


class PlainSpread(keras.losses.Loss):
    def call(self, y_true, y_pred):
        errors = y_true - y_pred
        return tf.square(errors - tf.reduce_mean(errors))


@spec(target="shared_batches:PlainSpread")
class Spread(Loss):
    """The variance of the errors in a batch, which is no mean of what examples give alone.

    Call arguments:
        y_true: `Float[batch]`.
        y_pred: `Float[batch]`.

    Returns:
        `Float[]`.
    """

    def call(self, y_true, y_pred):
        return np.var(y_true - y_pred)


class OwnSum(keras.Layer):
    def call(self, inputs):
        return tf.reduce_sum(inputs**2, 0)


class PooledSum(OwnSum):
    def call(self, inputs):
        return tf.distribute.get_replica_context().all_reduce("sum", super().call(inputs))


@spec(whole_batch=True)
class SumOfSquares(Layer):
    """Adds up the squares in the batches of all replicas.

    Call arguments:
        inputs: `Float[batch depth]`.

    Returns:
        `Float[depth]`.
    """

    def call(self, inputs):
        return np.sum(inputs**2, 0)
