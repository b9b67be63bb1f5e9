"""What XLA makes of a TensorFlow function."""

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2

from layers_conform.errors import Violation
from layers_conform.frameworks.tensorflow.environment import tensor_float_32

_PHILOX = 2  # In XLA's `RandomAlgorithm`, whose default is the chip's own.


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
        if device_type == "TPU":
            _use_the_tpus_generator(module, computation)
    return bytes(module.SerializeToString())


def _use_the_tpus_generator(module: Any, computation: Any) -> None:
    """Lowered on a CPU, noise is Philox's, which takes a TPU gigabytes.

    For a TPU, TensorFlow asks for the chip's own generator, whose state is one word shorter.
    """
    instructions = computation.instructions
    known = [each.id for other in module.computations for each in other.instructions]
    # An id's upper half names its computation.
    ids = itertools.count(max(n for n in known if n >> 32 == instructions[0].id >> 32) + 1)
    for place in reversed(range(len(instructions))):
        philox = instructions[place]
        if philox.rng_algorithm != _PHILOX:
            continue
        state, drawn, bits = (
            hlo_pb2.HloInstructionProto(id=number, name=f"noise.{number}", opcode=opcode)
            for opcode, number in zip(
                ("slice", "rng-bit-generator", "get-tuple-element"), ids, strict=False
            )
        )
        drawn.shape.CopyFrom(philox.shape)
        drawn.shape.tuple_shapes[0].dimensions[0] = 2
        state.shape.CopyFrom(drawn.shape.tuple_shapes[0])
        bits.shape.CopyFrom(drawn.shape.tuple_shapes[1])
        state.slice_dimensions.add(start=0, limit=2, stride=1)
        bits.tuple_index = 1
        state.operand_ids[:], drawn.operand_ids[:] = philox.operand_ids, [state.id]
        bits.operand_ids.append(drawn.id)
        philox.opcode = "tuple"
        philox.ClearField("rng_algorithm")
        philox.operand_ids.append(bits.id)
        for added in (bits, drawn, state):
            instructions.insert(place, added)
