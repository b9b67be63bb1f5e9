"""Layers that are wrong only in another layout, or on ragged inputs."""

import keras
import tensorflow as tf
from wrong_layers import MISTAKES

import layers_lib as ll


class IgnoresTheSetting(ll.GlobalPool):
    def __init__(self, *args, data_format=None, **kwargs):
        super().__init__(*args, data_format=data_format or "channels_last", **kwargs)


class StoresNoLayout(ll.GlobalPool):
    def get_config(self):
        return super().get_config() | {"data_format": None}


class DeclaresChannelsLast(ll.GlobalPool):
    def compute_output_shape(self, input_shape):
        last = ll.GlobalPool(
            running=self.running, keepdims=self.keepdims, data_format="channels_last"
        )
        return last.compute_output_shape(input_shape)


class ReshapesForATranspose(ll.GlobalPool):
    def call(self, inputs, mask=None):
        y = super().call(inputs, mask)
        if self.data_format == "channels_first" and self.running:
            return tf.reshape(tf.transpose(y, [0, 2, 1]), y.shape)
        return y


class ForgetsItsStateChannelsFirst(ll.MaskedConv):
    def step(self, x, state, *, mask=None):
        return super().step(x, state * (self.data_format == "channels_last"), mask=mask)


class PartsFollowTheSetting(ll.FeedForward):
    def _conv(self, name, input_shape, *args, **kwargs):
        return self._part(ll.Conv, name, input_shape, *args, **kwargs)


class AxisFollowsTheSetting(ll.InstanceNorm):
    def __init__(self, *, axis=-1, **kwargs):
        is_first = keras.config.image_data_format() == "channels_first"
        super().__init__(axis=1 if is_first else axis, **kwargs)


class StoresNoAxis(ll.InstanceNorm):
    def get_config(self):
        return super().get_config() | {"axis": -1}


class PoolsItsOwnPadding(ll.GlobalPool):
    def call(self, inputs, mask=None):
        if isinstance(inputs, tf.RaggedTensor) and not self.running:
            inputs = inputs.to_tensor()
        return super().call(inputs, mask)


class PoolsAllRowsTogether(ll.InstanceNorm):
    def call(self, inputs, mask=None):
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_values(super().call(inputs.values[None])[0])
        return super().call(inputs, mask)


class ReturnsPadding(ll.LayerNorm):
    def call(self, inputs, mask=None):
        y = super().call(inputs, mask)
        return y.to_tensor() if isinstance(y, tf.RaggedTensor) else y


class DetachesRows(ll.LayerNorm):
    def call(self, inputs, mask=None):
        if isinstance(inputs, tf.RaggedTensor):
            inputs = inputs.with_values(tf.stop_gradient(inputs.values))
        return super().call(inputs, mask)


MISTAKES += [
    (IgnoresTheSetting, "GlobalPool", "layout", "only as it is made"),
    (StoresNoLayout, "GlobalPool", "layout", "loaded with Keras set to channels_first"),
    (DeclaresChannelsLast, "GlobalPool", "layout", "In a model, the outputs have shapes"),
    (ReshapesForATranspose, "GlobalPool", "layout", "The output at"),
    (ForgetsItsStateChannelsFirst, "MaskedConv", "layout", "Decoding with channels_first"),
    (PartsFollowTheSetting, "FeedForward", "layout", "With Keras set to channels_first"),
    (AxisFollowsTheSetting, "InstanceNorm", "layout", "With Keras set to channels_first"),
    (StoresNoAxis, "InstanceNorm", "layout", "Stored with `axis=1`"),
    (PoolsItsOwnPadding, "GlobalPool", "ragged", "The output at"),
    (PoolsAllRowsTogether, "InstanceNorm", "ragged", "The output at"),
    (ReturnsPadding, "LayerNorm", "ragged", "It must be ragged"),
    (DetachesRows, "LayerNorm", "ragged", "The gradient for inputs"),
]
