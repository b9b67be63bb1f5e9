"""TensorFlow's switch for op determinism, which can be set in public but not read."""

from layers_lib._backends.private_keras.lookup import Module

config = Module("tensorflow.python.framework.config")


def is_required() -> bool:
    """Whether `tf.config.experimental.enable_op_determinism` is in force."""
    return bool(config.is_op_determinism_enabled())
