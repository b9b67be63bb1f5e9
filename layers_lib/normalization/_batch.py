"""What `norm="batch"` makes."""

from typing import Any

import keras
from keras import ops

from layers_lib._core.replicas import is_shared
from layers_lib.normalization._moments import own_moments, pooled

_INSTEAD = "use `norm=keras.layers.BatchNormalization()`, whose statistics are each replica's own"


# Weight files find a layer by the name of its class, so this has Keras's.
@keras.saving.register_keras_serializable(package="layers_lib")
class BatchNormalization(keras.layers.BatchNormalization):
    """Keras's layer on the last axis, with the statistics of all replicas.

    Keras's own `synchronized` is for TensorFlow alone, and does nothing once there is a mask.
    """

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if not (training and self.trainable and is_shared(inputs)):
            return super().call(inputs, training=training, mask=mask)
        x = ops.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
        _, mean, variance = pooled(own_moments(x, mask, x.shape[-1]), _INSTEAD)
        for moving, found in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(ops.cast(moving, x.dtype) * self.momentum + found * (1 - self.momentum))
        scale = ops.cast(self.gamma, x.dtype) * ops.rsqrt(variance + self.epsilon)
        return ops.cast((x - mean) * scale + ops.cast(self.beta, x.dtype), self.compute_dtype)
