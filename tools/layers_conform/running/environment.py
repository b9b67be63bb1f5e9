"""Process-wide TensorFlow and Keras settings."""

import contextlib
import warnings
from collections.abc import Iterator

import keras
import tensorflow as tf

from layers_conform.errors import UsageError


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
def image_data_format(name: str) -> Iterator[None]:
    previous = keras.config.image_data_format()
    keras.config.set_image_data_format(name)
    try:
        yield
    finally:
        keras.config.set_image_data_format(previous)


def existing_device(name: str) -> str:
    """Returns the device that `name`, such as `GPU:0` or `gpu`, means. It must be there."""
    known = [device.name.removeprefix("/device:") for device in tf.config.list_logical_devices()]
    wanted = name.upper().removeprefix("/").removeprefix("DEVICE:")
    wanted = wanted if ":" in wanted else f"{wanted}:0"
    if wanted not in known:  # TensorFlow would quietly use the CPU.
        raise UsageError(
            f"--device={name}: TensorFlow sees no such device, only {', '.join(known)}."
        )
    return wanted


@contextlib.contextmanager
def tensor_float_32(enabled: bool) -> Iterator[None]:
    """Switches TF32, in which a GPU multiplies float32 matrices with 10 bits of mantissa."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(enabled)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


@contextlib.contextmanager
def checking(device: str) -> Iterator[None]:
    """The settings of every check, whatever the caller's are."""
    quiet = warnings.catch_warnings(action="ignore")
    layout = image_data_format("channels_last")
    with global_policy("float32"), layout, tf.device(device), tensor_float_32(False), quiet:
        yield
