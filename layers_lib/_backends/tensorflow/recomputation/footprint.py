"""Measures the activation memory of a block by running it eagerly."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib._backends.tensorflow import private
from layers_lib._backends.tensorflow.recomputation.gradients import is_differentiable
from layers_lib._core.replay import Footprint, LiveBytes

_VIEWS = {"Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}


class _Buffer:
    """Lives as long as the tensors that share one allocation."""


class _Meter(LiveBytes):
    """Counts the bytes of the live tensors that it has been shown."""

    def add(self, tensor: Any) -> None:
        if tensor.dtype.is_numeric or tensor.dtype.is_bool:
            size = tensor.shape.num_elements() * tensor.dtype.size
            tensor.metered_buffer = _Buffer()
            self.count(tensor.metered_buffer, size)

    def see(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any], _: Any) -> None:
        if kind in _VIEWS:
            outputs[0].metered_buffer = getattr(inputs[0], "metered_buffer", None)
        elif kind != "ReadVariableOp":
            for output in outputs:
                self.add(output)


def footprint(block: Any, specs: Any) -> tuple[Footprint, Any]:
    """Returns a block's footprint and outputs. These and `specs` are `KerasTensor`s."""
    # Zeros stand in for the weights, which have no values yet in a first trace.
    with keras.StatelessScope([(v, tf.zeros(v.shape, v.dtype)) for v in block.variables]):
        return _measured(block, specs)


def _measured(block: Any, specs: Any) -> tuple[Footprint, Any]:
    meter = _Meter()
    with private.on_eager_ops(meter.see):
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
    outputs = tf.nest.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype.name), outputs)
    return Footprint(input_bytes, kept, meter.peak), outputs
