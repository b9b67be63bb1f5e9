"""Every use of private TensorFlow or Keras API. `tests/library/test_private.py` pins each one."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, masking, variables
from keras.src.backend.common.autocast_scope import AutocastScope
from keras.src.layers.layer import CallSpec
from keras.src.models.functional import Functional
from keras.src.saving import serialization_lib
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, forwardprop_util, record
from tensorflow.python.framework import op_callbacks, op_def_registry
from tensorflow.python.ops import control_flow_util, handle_data_util

# Keras: masks, shared layers and metrics.


def get_mask(tensor: Any) -> Any:
    """Returns the Keras mask attached to `tensor`, or `None`."""
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    """Attaches a Keras mask to `tensor`; `None` removes it."""
    masking.set_keras_mask(tensor, mask)


def get_logits(tensor: Any) -> Any:
    """Returns what a softmax or a sigmoid made `tensor` from, which Keras's losses use instead."""
    return getattr(tensor, "_keras_logits", None) if isinstance(tensor, tf.Tensor) else None


def set_logits(tensor: Any, logits: Any) -> None:
    if logits is not None:
        tensor._keras_logits = logits


def keep_shared(layer: Any) -> None:
    """Makes `layer` load as one object, however deeply a saved model nests its several holders.

    Keras gives a layer an id when it meets it a second time, and writes that into the first
    config, which by then its parent has copied. So the first meeting is made to count as a second.
    """
    if "get_config" not in vars(layer):
        layer.get_config = functools.partial(_config_of_shared, layer)


def _config_of_shared(layer: Any) -> Any:
    serialization_lib.record_object_after_serialization(layer, {})
    return type(layer).get_config(layer)


def call_off_graph(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `layer` on `KerasTensor`s, and leaves it no node of that call.

    A saved graph refers to a layer's calls by number, so a spare one would rewire it on loading.
    """
    count = len(layer._inbound_nodes)
    outputs = layer(*args, **kwargs)
    del layer._inbound_nodes[count:]
    return outputs


def copy_of_lambda(layer: Any, name: str) -> Any:
    """Copies a `Lambda` layer. Its config would be refused as unsafe, and lose its globals."""
    options = layer._output_shape, layer.mask, layer.arguments
    return keras.layers.Lambda(layer.function, *options, name=name, dtype=layer.dtype_policy)


def is_saving_or_loading() -> bool:
    """Whether Keras is keeping track of shared layers, as it does only for `.keras` files."""
    return global_state.get_global_attribute("shared_objects/id_to_obj_map") is not None


def mark_lower_is_better(metric: Any) -> None:
    """Tells callbacks in `mode="auto"` which way `metric` improves."""
    metric._direction = "down"


# Keras: the state of a call in progress.


def in_symbolic_scope() -> bool:
    """Whether Keras is only inferring shapes."""
    return global_state.get_global_attribute("symbolic_scope") is not None


def in_build() -> bool:
    """Whether the running code is a layer's `build`."""
    scopes = global_state.get_global_attribute("name_scope_stack")
    return bool(scopes) and not getattr(scopes[-1].caller, "built", True)


@contextlib.contextmanager
def _keras_globals(**values: Any) -> Iterator[None]:
    before = {name: global_state.get_global_attribute(name) for name in values}
    try:
        for name, value in values.items():
            global_state.set_global_attribute(name, value)
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)


class CallContext:
    """What a layer called now would inherit: `training` and its like, and the autocast dtype."""

    def __init__(self) -> None:
        self._call = global_state.get_global_attribute("current_call_ctx")
        self._values = copy.copy(self._call)
        self._autocast = global_state.get_global_attribute("autocast_scope")

    def rewind(self) -> None:
        """Undoes what layers have written to the live context since."""
        if self._call is not None:
            self._call.__dict__ = dict(vars(self._values))

    def restored(self) -> contextlib.AbstractContextManager[None]:
        """Puts a copy of this context in force."""
        call = copy.copy(self._values)
        return _keras_globals(current_call_ctx=call, autocast_scope=self._autocast)


def autocast_to(dtype: str | None) -> Any:
    """Returns a context in which weights are read in `dtype`, or with `None` in their own."""
    return AutocastScope(dtype)


def initialize_new_variables() -> bool:
    """Gives values to variables made in a stateless scope. Returns whether there were any."""
    pending = bool(global_state.get_global_attribute("uninitialized_variables"))
    with _keras_globals(stateless_scope=None, autocast_scope=None):
        variables.initialize_all_variables()
    return pending


def backing_variable(variable: Any) -> Any:
    """Returns the `tf.Variable` behind a Keras variable, whatever scopes are open."""
    return variable._value


def write_through(scope: Any, variable: Any, value: Any) -> None:
    """Assigns `variable` as if `scope`, which may be `None`, were the innermost one."""
    with _keras_globals(stateless_scope=scope):
        variable.assign(value)


def layer_adding_loss() -> Any:
    """In a scope's `add_loss`, returns the layer that called it, which Keras does not pass."""
    return sys._getframe(2).f_locals["self"]


def forget_loss(layer: Any, loss: Any) -> None:
    """Drops the `id` by which `layer` knows a loss in stateless scopes; Python may reuse it."""
    layer._loss_ids.discard(id(loss))


@contextlib.contextmanager
def losses_kept(layers: Iterable[Any]) -> Iterator[None]:
    """Keeps the losses of `layers`, which Keras clears at each outermost call."""
    before = [(layer, list(layer._losses)) for layer in layers]
    try:
        yield
    finally:
        for layer, losses in before:
            layer._losses[:] = losses


# Keras: layers and models.


def build_for_call(layer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Builds `layer` as a call with these tensors would, without making the call."""
    layer._maybe_build(CallSpec(layer._call_signature, layer._call_context_args, args, {**kwargs}))


def saved_kind(layer: Any) -> str:
    """Returns the kind of object that Keras's weight files take `layer` for."""
    return str(layer._obj_type())


def parts(layer: Any) -> list[Any]:
    """Returns `layer`, every layer within it, and the bare ops of their functional graphs."""
    found: dict[int, Any] = {}
    for each in layer._flatten_layers():
        graph = functional_graph(each)
        found |= {id(part): part for part in (each, *(graph.operations if graph else ()))}
    return list(found.values())


def functional_graph(model: Any) -> Any:
    """Returns a functional model itself, the one inside a built Sequential, or else `None`."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, Functional) else None


def graph_nodes(model: Any) -> list[Any]:
    """Returns the calls that a functional model makes, in the order that Keras makes them."""
    by_depth = model._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def node_arguments(node: Any, values: dict[int, Any]) -> tuple[Any, Any]:
    """Returns a node's `args` and `kwargs`, given the value of each `KerasTensor` by `id`."""
    args, kwargs = node.arguments.fill_in(values)
    return args, kwargs


class GraphModel(Functional):
    """A functional model whose subclass says how its graph is run, in `run_graph`."""

    def _run_through_graph(self, inputs: Any, **options: Any) -> Any:
        if options:  # Keras is checking the graph or inferring shapes.
            return super()._run_through_graph(inputs, **options)
        return keras.tree.pack_sequence_as(self._outputs_struct, self.run_graph(inputs))

    @classmethod
    def sharing(cls, model: Any) -> Any:
        """Returns a model with the graph, layers and settings of a functional or built one."""
        graph = functional_graph(model)
        twin = cls(graph._inputs_struct, graph._outputs_struct, name=model.name)
        twin.dtype_policy = model.dtype_policy
        twin._trainable = model.trainable  # The setter would overwrite every layer's own.
        return twin


# TensorFlow: tapes.


def stop_recording() -> contextlib.AbstractContextManager[None]:
    """Hides the enclosed ops from every tape."""
    return record.stop_recording()


def is_recorded(tensors: Sequence[Any]) -> bool:
    """Whether a `tf.GradientTape` watches any of `tensors`."""
    return bool(record.should_record_backprop(list(tensors)))


def is_differentiated(tensor: Any) -> bool:
    """Whether a tape or a forward accumulator watches `tensor`."""
    return bool(pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes([tensor]))


def has_tangent(tensors: Sequence[Any]) -> bool:
    """Whether a `tf.autodiff.ForwardAccumulator` watches any of `tensors`."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def any_tape() -> bool:
    """Whether a tape or a forward accumulator is recording."""
    return bool(record.could_possibly_record())


def variable_watcher() -> Any:
    """Returns a context whose `watched_variables()` are the trainable ones read inside it."""
    return record.VariableWatcher()


def next_serial() -> int:
    """Returns a number above the serial of every eager tensor so far, and below all later."""
    return int(pywrap_tfe.TFE_Py_UID())


def serial(tensor: Any) -> int:
    """Returns the number of an eager tensor."""
    return int(tensor._id)


def erase_from_tapes(serials: Iterable[int]) -> None:
    """Makes tapes release what they hold to differentiate these tensors. Give the newest first."""
    for number in serials:
        pywrap_tfe.TFE_Py_TapeSetDeleteTrace(number)


# TensorFlow: ops and graphs.


@contextlib.contextmanager
def on_eager_ops(report: Callable[[str, Sequence[Any], Sequence[Any]], None]) -> Iterator[None]:
    """Calls `report(op type or function name, inputs, outputs)` after each eager op."""

    def callback(
        kind: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:
            report(tf.compat.as_str(kind), inputs, outputs or ())

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def is_stateful_op(kind: str) -> bool | None:
    """Whether ops of this type are stateful; `None` if it names a function and not an op."""
    definition = op_def_registry.get(kind)
    return None if definition is None else bool(definition.is_stateful)


def function_nodes(name: str) -> Sequence[Any]:
    """Returns the `NodeDef`s of a traced function."""
    return list(context.context().get_function_def(name).node_def)


def variable_dtype(handle: Any) -> Any:
    """Returns the dtype of the variable behind a resource, or `None` for tables and the like."""
    symbolic = tf.is_symbolic_tensor(handle)
    data = handle_data_util.get_resource_handle_data(handle) if symbolic else handle._handle_data
    if data is None or len(data.shape_and_type) != 1:
        return None
    return tf.as_dtype(data.shape_and_type[0].dtype)


def captures(graph: Any) -> list[tuple[Any, Any]]:
    """Returns `(outer tensor, its stand-in)` for each tensor that `graph` has captured."""
    return list(getattr(graph, "captures", ()))


def captured(tensor: Any) -> Any:
    """Returns `tensor` as ops made now will see it, with tapes told that the two are one."""
    if tf.executing_eagerly():
        return tensor
    inner = tf.compat.v1.get_default_graph().capture(tensor)
    if inner is not tensor:  # The backward graph of a loop does not tell them.
        record.record_operation("captured_value", [inner], [tensor], lambda x: [x], lambda x: [x])
    return inner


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
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(fn, autograph.control_status_ctx(), convert_by_default=False)
