"""Reads the memory that a training step needs, from TensorFlow's allocator."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from layers_lib.examples._program import ExampleError


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, from a process that is set up for `of_a_step`."""
    # Without oneDNN, a product reserves as much as the CPU's cache, which swamps a small step.
    environment = mock.patch.dict(os.environ, TF_ENABLE_ONEDNN_OPTS="1")
    with environment, ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except (BrokenProcessPool, tf.errors.ResourceExhaustedError) as error:
            raise ExampleError(
                "Measuring ran out of memory. The model is saved; with more memory, run this again."
            ) from error


def _set_up() -> None:
    keras.config.set_image_data_format("channels_last")  # As in the parent.
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The usual one keeps no statistics.
    tf.config.set_visible_devices([], "GPU")  # The parent holds its memory.
    tf.get_logger().setLevel("ERROR")  # Each length is traced on purpose.


def of_a_step(loss_of: Callable[[Any], Any], weights: list[Any], batch: Any) -> tuple[float, float]:
    """Returns the loss, and the peak MiB on the CPU that it and its gradients add."""

    @tf.function(autograph=False)
    def step(batch: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = loss_of(batch)
        return loss, tape.gradient(loss, weights)

    step(batch)  # Tracing and optimizing take memory too.
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    loss = float(step(batch)[0])
    return loss, (tf.config.experimental.get_memory_info("CPU:0")["peak"] - before) / 2**20
