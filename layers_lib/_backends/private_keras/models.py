"""The insides of Keras's layers and functional models."""

from collections.abc import Sequence
from typing import Any

import keras

from layers_lib._backends.private_keras.lookup import Module, attribute, base_class

layer_module = Module("keras.src.layers.layer")
functional = Module("keras.src.models.functional")


def call_off_graph(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `layer` on `KerasTensor`s, and leaves it no node of that call.

    A saved graph refers to a layer's calls by number, so a spare one would rewire it on loading.
    """
    count = len(attribute(layer, "_inbound_nodes"))
    outputs = layer(*args, **kwargs)
    del attribute(layer, "_inbound_nodes")[count:]
    return outputs


def copy_of_lambda(layer: Any, name: str) -> Any:
    """Copies a `Lambda` layer. Its config would be refused as unsafe, and lose its globals."""
    options = attribute(layer, "_output_shape"), layer.mask, layer.arguments
    return keras.layers.Lambda(layer.function, *options, name=name, dtype=layer.dtype_policy)


def build_for_call(layer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Builds `layer` as a call with these tensors would, without making the call."""
    signature, inherited = (
        attribute(layer, "_call_signature"),
        attribute(layer, "_call_context_args"),
    )
    attribute(layer, "_maybe_build")(layer_module.CallSpec(signature, inherited, args, {**kwargs}))


def saved_kind(layer: Any) -> str:
    """Returns the kind of object that Keras's weight files take `layer` for."""
    return str(attribute(layer, "_obj_type")())


def parts(layer: Any) -> list[Any]:
    """Returns `layer`, every layer within it, and the bare ops of their functional graphs."""
    found: dict[int, Any] = {}
    for each in attribute(layer, "_flatten_layers")():
        graph = functional_graph(each)
        found |= {id(part): part for part in (each, *(graph.operations if graph else ()))}
    return list(found.values())


def functional_graph(model: Any) -> Any:
    """Returns a functional model itself, the one inside a built Sequential, or else `None`."""
    if isinstance(model, keras.Sequential):
        return attribute(model, "_functional")
    return model if isinstance(model, functional.Functional) else None


def graph_nodes(model: Any) -> list[Any]:
    """Returns the calls that a functional model makes, in the order that Keras makes them."""
    by_depth = attribute(model, "_nodes_by_depth")
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def inputs_of(model: Any) -> Any:
    """Returns a functional model's inputs, nested as they were given."""
    return attribute(model, "_inputs_struct")


def last_call(output: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Returns the layer that gave a `KerasTensor`, its input and its keywords."""
    layer, index, _ = attribute(output, "_keras_history")
    node = attribute(layer, "_inbound_nodes")[index]
    return layer, next(iter(node.input_tensors), None), node.arguments.kwargs


def node_arguments(node: Any, values: dict[int, Any]) -> tuple[Any, Any]:
    """Returns a node's `args` and `kwargs`, given the value of each `KerasTensor` by `id`."""
    args, kwargs = node.arguments.fill_in(values)
    return args, kwargs


Functional: Any = base_class(functional, "Functional")


class GraphModel(Functional):
    """A functional model whose subclass says how its graph is run, in `run_graph`."""

    def _run_through_graph(self, inputs: Any, **options: Any) -> Any:
        # Keras also comes here to check the graph, to infer shapes and to clone.
        is_symbolic = any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(inputs))
        if is_symbolic or "call_fn" in options:
            return super()._run_through_graph(inputs, **options)
        # Keras 3.15 hands `training` to each layer through this, where 3.16 lets them inherit it.
        prepare = options.get("operation_fn", lambda operation: operation)
        return keras.tree.pack_sequence_as(self._outputs_struct, self.run_graph(inputs, prepare))

    @classmethod
    def sharing(cls, model: Any) -> Any:
        """Returns a model with the graph, layers and settings of a functional or built one."""
        graph = functional_graph(model)
        twin = cls(inputs_of(graph), attribute(graph, "_outputs_struct"), name=model.name)
        twin.dtype_policy = model.dtype_policy
        twin._trainable = model.trainable  # The setter would overwrite every layer's own.
        return twin
