"""What XLA makes of a TensorFlow function."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2


def _stage(stage: str, function: Callable[..., Any], *arguments: Any) -> bytes:
    compiled = tf.function(function, jit_compile=True)
    return bytes(compiled.experimental_get_compiler_ir(*arguments)(stage=stage))


def bytes_on_the_host(function: Callable[..., Any], *arguments: Any) -> int:
    """Returns the size of all the buffers that the compiled function needs."""
    program = hlo_pb2.HloProto.FromString(
        _stage("optimized_hlo_proto_serialized", function, *arguments)
    )
    return sum(buffer.size for buffer in program.buffer_assignment.buffer_allocations)
