"""Watches a block's ops: what they compute, from which outside tensors, with what side effects."""

import collections
import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import private
from layers_lib._backends.tensorflow.recomputation import digests
from layers_lib._backends.tensorflow.recomputation.gradients import is_differentiable

# Ops that TensorFlow calls stateful, but that give the same result when they run again.
_REPEATABLE = (
    *("ReadVariableOp", "ResourceGather", "VariableShape", "VarIsInitializedOp"),
    *("DisableCopyOnRead", "LookupTableFind", "LookupTableSize", "TensorArray"),
    *("Assert", "CheckNumerics", "Print", "Stateless", "CudnnRNN"),
    *("Collective", "Nccl", "CrossReplicaSum", "AllToAll"),  # Every replica replays them too.
    *("If", "Case", "While", "StatefulPartitionedCall"),  # Judged by their bodies.
)

_POOLED = digests.of_name("made for all replicas")

# Tells a tensor from the others of its pass: its digest, and how many had that digest before it.
Key = tuple[int, int]


@functools.lru_cache(maxsize=4096)
def _side_effects(kind: str) -> frozenset[str]:
    """Returns the op types that cannot run twice, in an op type or a function of this name."""
    stateful = private.is_stateful_op(kind)
    if stateful is None:
        nodes = private.function_definition(kind).node_def
        return frozenset().union(*map(_side_effects_of_node, nodes))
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
        linked = self.tensor is self.origin or self.tensor is private.captured(self.origin)
        separate = not linked and self.tensor.dtype != tf.resource
        return [self.origin, self.tensor] if separate else [self.origin]

    def value(self) -> Any:
        """Returns the tensor or, if it is a variable's handle, the variable's value now."""
        dtype = private.variable_dtype(self.tensor) if self.tensor.dtype == tf.resource else None
        if dtype is None:
            return self.tensor
        return tf.raw_ops.ReadVariableOp(resource=self.tensor, dtype=dtype)


class Activity:
    """What a block did, apart from its use of Keras variables.

    Attributes:
        closures: The outside tensors that it used, in order of first use.
        origins: To be filled in beforehand: the origin of a closure, by the `id` of a stand-in.
        side_effects: The types of its ops that cannot run twice.
        computed: The digest of each differentiable tensor that it made.
        constants: In eager mode, the tensors that it made from Python or NumPy values.
        found: In eager mode, those of its tensors whose keys were `sought`.
    """

    def __init__(self, given: Sequence[Any], sought: Collection[Key]) -> None:
        self._digests: dict[int, int] = {}
        self._closures: dict[int, Closure] = {}
        self._sought = sought
        self._ignored: list[range] = []
        self._ignoring = False
        self.origins: dict[int, Any] = {}
        self.side_effects: set[str] = set()
        self.computed: set[int] = set()
        self.constants: list[Any] = []
        self.found: dict[Key, Any] = {}
        for place, tensor in enumerate(given):
            self.name(tensor, "argument", place)

    @property
    def closures(self) -> list[Closure]:
        return list(self._closures.values())

    def name(self, tensor: Any, *name: Any) -> None:
        """Says that `tensor` is handed to the block, and is known by `name` in every pass."""
        self._digests[self._number(tensor)] = digests.of_name(*name)

    def digest(self, tensor: Any) -> int:
        """Returns the digest of a tensor that the block made."""
        return self._digests[self._number(tensor)]

    def _note(self, tensor: Any, origin: Any) -> None:
        self._closures.setdefault(id(tensor), Closure(tensor, origin))
        self.name(tensor, "closure", id(self.origins.get(id(tensor), origin)))

    def _add(self, op_digest: int, outputs: Sequence[Any]) -> None:
        for place, tensor in enumerate(outputs):
            digest = self._digests[self._number(tensor)] = hash((op_digest, place))
            if is_differentiable(tensor):
                self.computed.add(digest)
                self._follow(tensor, digest)

    def _follow(self, tensor: Any, digest: int) -> None:
        """Is shown each differentiable tensor that the block makes."""

    def _number(self, tensor: Any) -> int:
        raise NotImplementedError

    def _clock(self) -> int:
        raise NotImplementedError

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Watches the enclosed ops. The attributes are complete once it ends."""
        raise NotImplementedError

    def release(self) -> None:
        """Makes tapes let go of the block's intermediate values."""

    def survivors(self) -> dict[Key, Any]:
        """Returns the released tensors that something still holds. A graph releases none."""
        return {}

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
    def _number(self, tensor: Any) -> int:
        return private.serial(tensor)

    def _clock(self) -> int:
        return private.next_serial()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._thread, self._start = threading.get_ident(), self._clock()
        self._made: set[int] = set()
        self._ignored_inputs: set[int] = set()
        self._followed: dict[Key, weakref.ref[Any]] = {}
        self._repeats: collections.Counter[int] = collections.Counter()
        with private.on_eager_ops(self._see), private.variable_watcher() as watcher:
            yield
            variables = watcher.watched_variables()
        # An op given a `tf.Variable` may read it unannounced; the value shows up as a constant.
        for handle in (variable.handle for variable in variables):
            if private.serial(handle) not in self._ignored_inputs:
                self._note(handle, handle)

    def _see(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any], settings: Any) -> None:
        self._made.update(map(private.serial, outputs))
        if threading.get_ident() != self._thread:  # Replicas share their callbacks.
            return
        if self._ignoring:
            self._ignored_inputs.update(map(private.serial, inputs))
        else:
            self.side_effects |= _side_effects(kind)
            used = [self._used(tensor) for tensor in inputs]
            self._add(digests.of_eager_op(kind, settings, used), outputs)

    def _used(self, tensor: Any) -> int:
        if (number := private.serial(tensor)) not in self._digests:
            if number < self._start:
                self._note(tensor, tensor)
            elif number in self._made:
                return _POOLED
            else:
                self.constants.append(tensor)
                self._digests[number] = digests.of_constant(tensor)
        return self._digests[number]

    def _follow(self, tensor: Any, digest: int) -> None:
        key = digest, self._repeats[digest]
        self._repeats[digest] += 1
        self._followed[key] = weakref.ref(tensor)
        if key in self._sought:
            self.found[key] = tensor

    def release(self) -> None:
        # Pausing the tapes instead would also silence any tape that the block opens itself.
        private.erase_from_tapes(sorted(self._made.difference(*self._ignored), reverse=True))
        self._made.clear()

    def survivors(self) -> dict[Key, Any]:
        alive = {key: reference() for key, reference in self._followed.items()}
        return {key: tensor for key, tensor in alive.items() if tensor is not None}


class _GraphActivity(Activity):
    def __init__(self, given: Sequence[Any], sought: Collection[Key]) -> None:
        super().__init__(given, sought)
        self._graph = tf.compat.v1.get_default_graph()

    def _number(self, tensor: Any) -> int:
        return id(tensor)  # The graph keeps it alive.

    def _clock(self) -> int:
        return int(self._graph.num_operations())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        start = self._clock()
        with tf.name_scope(f"recompute_{private.next_serial()}") as scope:
            yield
        made = dict(enumerate(self._graph.get_operations()[start:], start))
        inside = set(made.values())
        origins = {id(inner): outer for outer, inner in private.captures(self._graph)}
        # Replicas that wait for each other, as in an all-reduce, take turns to extend one graph.
        shared = tf.distribute.get_strategy().num_replicas_in_sync > 1
        for index in sorted(set(made).difference(*self._ignored)):
            op = made[index]
            if (shared and scope not in op.name) or any(id(x) in origins for x in op.outputs):
                continue
            node = op.node_def
            self.side_effects |= _side_effects_of_node(node)
            for tensor in op.inputs:
                is_outside = id(tensor) in origins or tensor.op not in inside
                if is_outside and id(tensor) not in self._digests:
                    self._note(tensor, origins.get(id(tensor), tensor))
            used = [self._digests.get(id(tensor), _POOLED) for tensor in op.inputs]
            self._add(digests.of_node(node, used), op.outputs)


def new_activity(given: Sequence[Any], sought: Collection[Key] = ()) -> Activity:
    """Returns a watcher, for eager mode or the current graph, of a block handed `given`."""
    return (_EagerActivity if tf.executing_eagerly() else _GraphActivity)(given, sought)
