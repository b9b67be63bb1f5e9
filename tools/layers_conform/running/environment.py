"""Process-wide TensorFlow and Keras settings."""

import contextlib
import warnings
from collections.abc import Iterator

import keras
import tensorflow as tf


def request_two_devices() -> None:
    """Splits the CPU in two for the replica check, if TensorFlow has not started yet."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    if tf.config.get_logical_device_configuration(cpu) is None:
        with contextlib.suppress(RuntimeError):
            halves = [tf.config.LogicalDeviceConfiguration() for _ in range(2)]
            tf.config.set_logical_device_configuration(cpu, halves)


@contextlib.contextmanager
def global_policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """The settings of every check, whatever the caller's are."""
    # The CPU, because tolerances assume true float32 and a GPU may use TF32.
    with global_policy("float32"), tf.device("CPU:0"), warnings.catch_warnings(action="ignore"):
        yield
