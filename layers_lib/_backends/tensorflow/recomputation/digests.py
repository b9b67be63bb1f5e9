"""Numbers that stand for how a tensor was computed: its op, its settings and its inputs' digests.

Two passes whose results have equal digests computed the same function of the same tensors.
"""

import functools
import graphlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from layers_lib._backends.tensorflow import private

# These tell one use of an op from the next, and do not change what it computes.
_SERIAL_ATTRIBUTES = ("token", "shared_name", "instance_key")


def of_name(*parts: Any) -> int:
    """Returns the digest of a tensor that comes from outside the pass."""
    return hash(repr(parts))


def of_constant(tensor: Any) -> int:
    """Returns the digest of an eager tensor's value."""
    if tensor.dtype in (tf.resource, tf.variant):
        return of_name(tensor.dtype)
    value = np.asarray(tensor.numpy())
    data = repr(value.tolist()) if tensor.dtype == tf.string else value.tobytes()
    return hash((tensor.dtype.name, value.shape, data))


def of_eager_op(kind: str, attributes: Sequence[Any] | None, inputs: Sequence[int]) -> int:
    """Returns the digest of an op or a function call, given its attributes' names and values."""
    if private.is_stateful_op(kind) is None:
        return _combined("call", _of_function(kind), inputs)
    pairs = zip(attributes[::2], attributes[1::2], strict=True) if attributes else ()
    return _combined(kind, repr([pair for pair in pairs if _matters(pair[0])]), inputs)


def of_node(node: Any, inputs: Sequence[int]) -> int:
    """Returns the digest of a graph's `NodeDef`."""
    settings = []
    for name in sorted(filter(_matters, node.attr)):
        value = node.attr[name]
        bodies = tuple(_of_function(f.name) for f in (value.func, *value.list.func) if f.name)
        settings.append((name, bodies or value.SerializeToString(deterministic=True)))
    return _combined(node.op, tuple(settings), inputs)


def _matters(attribute: str) -> bool:
    return attribute[0] != "_" and attribute not in _SERIAL_ATTRIBUTES


def _combined(kind: str, settings: Any, inputs: Sequence[int]) -> int:
    if kind.startswith("Collective"):  # Its other inputs number the use.
        inputs = inputs[:1]
    return hash((kind, settings, *inputs))


@functools.lru_cache(maxsize=4096)
def _of_function(name: str) -> int:
    """Goes by the body, since each trace of a branch, a loop or a function gets a new name."""
    function = private.function_definition(name)
    nodes = {node.name: node for node in function.node_def}
    digests = {each.name: of_name(i) for i, each in enumerate(function.signature.input_arg)}

    def of_tensor(reference: str) -> int:
        maker, _, output = reference.partition(":")
        if maker in nodes and nodes[maker].op == "Identity":  # Only some traces end in one.
            return of_tensor(nodes[maker].input[0])
        return hash((digests[maker], output))

    inputs = {key: [x for x in node.input if x[0] != "^"] for key, node in nodes.items()}
    makers = {key: [x.partition(":")[0] for x in used] for key, used in inputs.items()}
    for key in graphlib.TopologicalSorter(makers).static_order():
        if key in nodes:
            digests[key] = of_node(nodes[key], [of_tensor(x) for x in inputs[key]])
    return hash(tuple(of_tensor(function.ret[each.name]) for each in function.signature.output_arg))
