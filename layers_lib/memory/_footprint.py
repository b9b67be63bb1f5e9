"""Measures the activation memory of blocks by running them eagerly, one at a time."""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import tensorflow as tf

from layers_lib import _private
from layers_lib.memory._gradients import is_differentiable
from layers_lib.memory._plan import Footprint

_VIEWS = {"Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}


class _Buffer:
    """Lives as long as the tensors that share one allocation."""


class _Meter:
    """Counts the bytes of the live tensors that it has been shown."""

    def __init__(self) -> None:
        self.live = self.peak = 0

    def add(self, tensor: Any) -> None:
        if tensor.dtype.is_numeric or tensor.dtype.is_bool:
            size = tensor.shape.num_elements() * tensor.dtype.size
            tensor.metered_buffer = _Buffer()
            weakref.finalize(tensor.metered_buffer, self._change, -size)
            self._change(size)

    def _change(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def see(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any], _: Any) -> None:
        if kind in _VIEWS:
            outputs[0].metered_buffer = getattr(inputs[0], "metered_buffer", None)
        elif kind != "ReadVariableOp":
            for output in outputs:
                self.add(output)


def _measure_one(block: Callable[..., Any], specs: Any) -> tuple[Footprint, Any]:
    meter = _Meter()
    with _private.on_eager_ops(meter.see):
        inputs = tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), specs)
        for tensor in tf.nest.flatten(inputs):
            meter.add(tensor)
        input_bytes = meter.live
        with tf.GradientTape() as tape:
            sources = [x for x in tf.nest.flatten(inputs) if is_differentiable(x)]
            tape.watch(sources)
            outputs = block(inputs, training=True)
        targets = [y for y in tf.nest.flatten(outputs) if is_differentiable(y)]
        output_bytes = sum(y.shape.num_elements() * y.dtype.size for y in targets)
        kept = max(input_bytes, meter.live - output_bytes)  # The outputs count for the next block.
        if targets and sources:
            tape.gradient(targets, sources)
    footprint = Footprint(input_bytes, kept, meter.peak)
    return footprint, tf.nest.map_structure(tf.TensorSpec.from_tensor, outputs)


def measure(blocks: Sequence[keras.Layer], specs: Any) -> list[Footprint]:
    """Returns the footprint of each block of a stack whose inputs have these `tf.TensorSpec`s."""
    policy, footprints = keras.config.dtype_policy(), []

    def measure_all(unused: Any) -> Any:
        inputs = specs
        for block in blocks:
            # Zeros stand in for the weights, which have no values yet in a first trace.
            zeros = [(v, tf.zeros(v.shape, v.dtype)) for v in block.variables]
            with keras.StatelessScope(zeros):
                footprint, inputs = _measure_one(block, inputs)
            footprints.append(footprint)
        return unused

    def run() -> None:
        keras.config.set_dtype_policy(policy)
        # As the outermost layers of a call, the blocks would lose the losses they have added.
        keras.layers.Lambda(measure_all, dtype="float32", name="measure")(tf.zeros(()))

    # A new thread is eager, and has none of the caller's tapes, graphs and Keras scopes.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()
    return footprints
