"""What XLA makes of a TensorFlow function."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2

from layers_conform.errors import Violation
from layers_conform.running.environment import tensor_float_32

_CHIPS_OWN_GENERATOR, _PHILOX = 0, 2  # Of XLA's `RandomAlgorithm`.


def _stage(stage: str, function: Callable[..., Any], arguments: Any) -> bytes:
    """Lowers `function` from shapes alone, so that no input's value can be folded into it."""
    compiled = tf.function(
        lambda *flat: function(*tf.nest.pack_sequence_as(arguments, flat)), jit_compile=True
    )
    shapes = [tf.TensorSpec(x.shape, x.dtype) for x in tf.nest.flatten(arguments)]
    return bytes(compiled.experimental_get_compiler_ir(*shapes)(stage=stage))


def bytes_on_the_host(function: Callable[..., Any], *arguments: Any) -> int:
    """Returns the size of all the buffers that the compiled function needs."""
    program = hlo_pb2.HloProto.FromString(
        _stage("optimized_hlo_proto_serialized", function, arguments)
    )
    return sum(buffer.size for buffer in program.buffer_assignment.buffer_allocations)


def for_device(device_type: str, function: Callable[..., Any], *arguments: Any) -> bytes:
    """Returns the HLO module of `function`, traced under `tf.device(device_type)`."""

    def placed(*tensors: Any) -> Any:
        with tf.device(f"/device:{device_type}:0"):
            return function(*tensors)

    with tensor_float_32(True):  # As it is by default. Off, it would ask for slower products.
        module = hlo_pb2.HloModuleProto.FromString(_stage("hlo_serialized", placed, arguments))
    for computation in module.computations:
        for instruction in computation.instructions:
            if instruction.opcode == "set-dimension-size" and any(
                instruction.shape.is_dynamic_dimension
            ):
                op = instruction.metadata.op_type or "an op"
                raise Violation(
                    f"The shape that {op} returns depends on the data. Keep the shape, and use "
                    "`tf.where(condition, x, y)` to select."
                )
            if instruction.opcode == "copy":  # Seed state makes these. StableHLO has no such op.
                instruction.opcode = "reshape"
            if device_type == "TPU" and instruction.rng_algorithm == _PHILOX:
                # Lowered here, noise is Philox. For a TPU, TensorFlow asks for the chip's own
                # generator, and Philox would take gigabytes there.
                instruction.rng_algorithm = _CHIPS_OWN_GENERATOR
    return bytes(module.SerializeToString())
