"""TensorFlow's process-wide settings and its devices."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from layers_conform.errors import CannotRun, UsageError


def request_two_devices() -> None:
    """Splits the CPU in two for the replica check, if TensorFlow has not started yet."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    if tf.config.get_logical_device_configuration(cpu) is None:
        with contextlib.suppress(RuntimeError):
            halves = [tf.config.LogicalDeviceConfiguration() for _ in range(2)]
            tf.config.set_logical_device_configuration(cpu, halves)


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


def mirrored_strategy() -> Any:
    devices = tf.config.list_logical_devices("CPU")[:2]
    if len(devices) < 2:
        raise CannotRun(
            "TensorFlow started with one CPU device. Call `conformance_test` before it "
            "runs any op, or use the `layers-conform` command."
        )
    # Not collectives: their keys repeat in each new strategy, and a clash aborts them for good.
    reduction = tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([device.name for device in devices], reduction)
