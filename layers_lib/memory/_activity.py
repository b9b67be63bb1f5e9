"""Watches a block's ops, to learn which outside tensors it uses and whether it has side effects."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from layers_lib import _private

# Ops that TensorFlow calls stateful, but that give the same result when they run again.
_REPEATABLE = (
    *("ReadVariableOp", "ResourceGather", "VariableShape", "VarIsInitializedOp"),
    *("DisableCopyOnRead", "LookupTableFind", "LookupTableSize", "TensorArray"),
    *("Assert", "CheckNumerics", "Print", "Stateless", "CudnnRNN", "Collective", "Nccl"),
    *("If", "Case", "While", "StatefulPartitionedCall"),  # Judged by their bodies.
)


@functools.lru_cache(maxsize=4096)
def _side_effects(kind: str) -> frozenset[str]:
    """Returns the op types that cannot run twice, in an op type or a function of this name."""
    stateful = _private.is_stateful_op(kind)
    if stateful is None:
        return frozenset().union(*map(_side_effects_of_node, _private.function_nodes(kind)))
    return frozenset([kind] if stateful and not kind.startswith(_REPEATABLE) else [])


def _side_effects_of_node(node: Any) -> frozenset[str]:
    bodies = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
    return _side_effects(node.op).union(*(_side_effects(name) for name in bodies if name))


@dataclasses.dataclass(frozen=True, eq=False)
class Closure:
    """A tensor that a block used although it was neither an argument nor made inside.

    Attributes:
        tensor: The tensor as the block's ops saw it.
        origin: The tensor of an outer graph that it stands in for, or else the same one.
    """

    tensor: Any
    origin: Any

    def roots(self) -> list[Any]:
        """Returns the tensors to watch: Python may hold either, and another graph parts them."""
        linked = self.tensor is self.origin or self.tensor is _private.captured(self.origin)
        separate = not linked and self.tensor.dtype != tf.resource
        return [self.origin, self.tensor] if separate else [self.origin]


class Activity:
    """What a block did, apart from its use of Keras variables.

    Attributes:
        closures: The outside tensors that it used, in order of first use.
        side_effects: The types of its ops that cannot run twice.
        constants: In eager mode, the tensors that it made from Python or NumPy values.
        kinds: In eager mode, the type of each of its ops.
    """

    def __init__(self, given: Sequence[Any]) -> None:
        self._given = {id(tensor) for tensor in given}
        self._closures: dict[int, Closure] = {}
        self.side_effects: set[str] = set()
        self.constants: list[Any] = []
        self.kinds: list[str] = []
        self._ignored: list[range] = []
        self._ignoring = False

    @property
    def closures(self) -> list[Closure]:
        return list(self._closures.values())

    def _note(self, tensor: Any, origin: Any) -> None:
        if id(tensor) not in self._given:
            self._closures.setdefault(id(tensor), Closure(tensor, origin))

    def _clock(self) -> int:
        raise NotImplementedError

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Watches the enclosed ops. The attributes are complete once it ends."""
        raise NotImplementedError

    def release(self) -> None:
        """Makes tapes let go of the block's intermediate values."""

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """Marks the enclosed ops as bookkeeping, and not the block's own."""
        start, before, self._ignoring = self._clock(), self._ignoring, True
        try:
            yield
        finally:
            self._ignoring = before
            self._ignored.append(range(start, self._clock()))


class _EagerActivity(Activity):
    def _clock(self) -> int:
        return _private.next_serial()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._thread, self._start = threading.get_ident(), self._clock()
        self._made: set[int] = set()
        self._ignored_inputs: set[int] = set()
        with _private.on_eager_ops(self._see), _private.variable_watcher() as watcher:
            yield
            variables = watcher.watched_variables()
        # An op given a `tf.Variable` may read it unannounced; the value shows up as a constant.
        for handle in (variable.handle for variable in variables):
            if _private.serial(handle) not in self._ignored_inputs:
                self._note(handle, handle)

    def _see(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if threading.get_ident() != self._thread:  # Replicas share their callbacks.
            self._made.update(map(_private.serial, outputs))
            return
        if self._ignoring:
            self._ignored_inputs.update(map(_private.serial, inputs))
        else:
            self.kinds.append(kind)
            self.side_effects |= _side_effects(kind)
            for tensor in inputs:
                if (number := _private.serial(tensor)) < self._start:
                    self._note(tensor, tensor)
                elif number not in self._made:
                    self.constants.append(tensor)
        self._made.update(map(_private.serial, outputs))

    def release(self) -> None:
        # Pausing the tapes instead would also silence any tape that the block opens itself.
        _private.erase_from_tapes(sorted(self._made.difference(*self._ignored), reverse=True))
        self._made.clear()


class _GraphActivity(Activity):
    def __init__(self, given: Sequence[Any]) -> None:
        super().__init__(given)
        self._graph = tf.compat.v1.get_default_graph()

    def _clock(self) -> int:
        return int(self._graph.num_operations())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        start = self._clock()
        with tf.name_scope(f"recompute_{_private.next_serial()}") as scope:
            yield
        made = dict(enumerate(self._graph.get_operations()[start:], start))
        inside = set(made.values())
        origins = {id(inner): outer for outer, inner in _private.captures(self._graph)}
        # Replicas that wait for each other, as in an all-reduce, take turns to extend one graph.
        shared = tf.distribute.get_strategy().num_replicas_in_sync > 1
        for index in sorted(set(made).difference(*self._ignored)):
            op = made[index]
            if op.type == "Const" or (shared and scope not in op.name):
                continue
            self.side_effects |= _side_effects_of_node(op.node_def)
            for tensor in op.inputs:
                if id(tensor) in origins or tensor.op not in inside:
                    self._note(tensor, origins.get(id(tensor), tensor))


def new_activity(given: Sequence[Any]) -> Activity:
    """Returns a watcher, for eager mode or the current graph, of a block handed `given`."""
    return _EagerActivity(given) if tf.executing_eagerly() else _GraphActivity(given)
