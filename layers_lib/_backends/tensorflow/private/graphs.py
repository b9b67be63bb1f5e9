"""TensorFlow's ops and graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from layers_lib._backends.private_keras.lookup import Module, attribute

autograph = Module("tensorflow.__internal__.autograph")
context = Module("tensorflow.python.eager.context")
control_flow_util = Module("tensorflow.python.ops.control_flow_util")
handle_data_util = Module("tensorflow.python.ops.handle_data_util")
op_callbacks = Module("tensorflow.python.framework.op_callbacks")
op_def_registry = Module("tensorflow.python.framework.op_def_registry")


@contextlib.contextmanager
def on_eager_ops(report: Callable[[str, Any, Any, Any], None]) -> Iterator[None]:
    """Calls `report(op type or function name, inputs, outputs, attributes)` after each eager op."""

    def callback(
        kind: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:
            report(tf.compat.as_str(kind), inputs, outputs or (), attrs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@functools.lru_cache(maxsize=4096)
def is_stateful_op(kind: str) -> bool | None:
    """Whether ops of this type are stateful; `None` if it names a function and not an op."""
    definition = op_def_registry.get(kind)
    return None if definition is None else bool(definition.is_stateful)


def function_definition(name: str) -> Any:
    """Returns the `FunctionDef` of a traced function."""
    return context.context().get_function_def(name)


def variable_dtype(handle: Any) -> Any:
    """Returns the dtype of the variable behind a resource, or `None` for tables and the like."""
    symbolic = tf.is_symbolic_tensor(handle)
    data = (
        handle_data_util.get_resource_handle_data(handle)
        if symbolic
        else attribute(handle, "_handle_data")
    )
    if data is None or len(data.shape_and_type) != 1:
        return None
    return tf.as_dtype(data.shape_and_type[0].dtype)


def captures(graph: Any) -> list[tuple[Any, Any]]:
    """Returns `(outer tensor, its stand-in)` for each tensor that `graph` has captured."""
    return list(getattr(graph, "captures", ()))


def enclosing_graph(graph: Any) -> Any:
    """Returns the graph around a `tf.cond` branch or a loop's body; `None` for other graphs."""
    return graph.outer_graph if getattr(graph, "is_control_flow_graph", False) else None


def eager_device_scope() -> str:
    """Returns the `tf.device` around the running code, or around the trace; `""` if none."""
    return str(context.context().device_name)


def in_xla_context() -> bool:
    """Whether the graph being traced, or one around it, will be compiled by XLA."""
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def converted_like_caller(fn: Callable[..., Any]) -> Any:
    """Returns `fn` converted by AutoGraph if the calling code was."""
    return autograph.tf_convert(fn, autograph.control_status_ctx(), convert_by_default=False)
