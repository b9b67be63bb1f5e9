"""One call of a block, kept in a form that can be run again and differentiated."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_lib import _private
from layers_lib.memory import _errors
from layers_lib.memory._activity import Activity, new_activity
from layers_lib.memory._gradients import add_gradients, after, is_differentiable
from layers_lib.memory._state import ForwardScope, ReplayScope

_TENSOR = object()  # Marks a tensor's place among the leaves of the arguments.


@dataclasses.dataclass(frozen=True)
class Replay:
    """The result of running a block again.

    Attributes:
        results: As in the first pass.
        argument_gradients: One for each tensor argument; `None` where there is none.
        source_gradients: One for each of the recording's `sources`.
    """

    results: list[Any]
    argument_gradients: list[Any]
    source_gradients: list[Any]


class Recording:
    """Runs `fn(*args, **kwargs)` once, commits its updates, and keeps what a replay needs.

    The tensor arguments are not kept: the caller holds or reconstructs them.

    Attributes:
        sources: All other tensors that the results depend on: variables' values, then closures.
        results: The differentiable outputs, then the added losses, then `with_logits` those that
            Keras attached to the outputs, all cut off from every tape. `finish` releases them.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, *, with_logits: bool = True
    ) -> None:
        self._fn, self._with_logits = fn, with_logits
        self._structure = tf.nest.map_structure(lambda _: None, (args, kwargs))
        self._leaves = [_kept(leaf) for leaf in tf.nest.flatten((args, kwargs))]
        arguments = tensor_arguments(args, kwargs)
        places = {id(x): place for place, x in enumerate(arguments)}
        self._places = [places[id(x)] for x in tf.nest.flatten((args, kwargs)) if id(x) in places]
        self._masks = [_private.get_mask(x) for x in arguments]
        self._logits = [_private.get_logits(x) for x in arguments]  # If used, they are closures.
        self._context = _private.CallContext()

        activity, scope = self._first_pass(arguments)
        self._closures = activity.closures
        self._op_kinds, self._constants = activity.kinds, activity.constants
        self._variable_ids = list(scope.variables)
        self._written_ids = list(scope.writes)
        self._loss_layers = [layer for layer, _ in scope.added_losses]
        self._losses_left = [any(x is y for y in scope.losses) for _, x in scope.added_losses]
        self._shapes = [result.shape for result in self.results]
        self.sources = [scope.first_values[key] for key in self._variable_ids]
        self.sources += [_value_of(closure.tensor) for closure in self._closures]
        self._wanted = [is_wanted(source) for source in self.sources]
        for key, value in scope.writes.items():
            scope.variables[key].assign(value)

    def _attach_masks(self, arguments: Sequence[Any]) -> list[Any]:
        """Gives `arguments` copies of their masks, and returns those.

        Copies belong to the graph of this pass, which a gradient of its gradient can reach.
        """
        masks = [None if mask is None else tf.identity(mask) for mask in self._masks]
        for argument, mask in zip(arguments, masks, strict=True):
            _private.set_mask(argument, mask)
        return [mask for mask in masks if mask is not None]

    def _run(self, arguments: Sequence[Any], activity: Activity, scope: Any) -> tuple[Any, Any]:
        """Returns the outputs, and the tensors among them and the losses that have gradients."""
        for argument, logits in zip(arguments, self._logits, strict=True):
            _private.set_logits(argument, logits)
        tensors = (arguments[place] for place in self._places)
        leaves = [next(tensors) if leaf is _TENSOR else leaf for leaf in self._leaves]
        args, kwargs = tf.nest.pack_sequence_as(self._structure, leaves)
        with activity.watching(), scope:
            outputs = tf.nest.map_structure(_read, self._fn(*args, **kwargs))
            floats = filter(is_differentiable, tf.nest.flatten(outputs, expand_composites=True))
            losses = [x for _, x in scope.added_losses]
            logits = map(_private.get_logits, tf.nest.flatten(outputs) if self._with_logits else ())
            # The identity shows the watcher a closure that is returned as it is.
            results = [tf.identity(x) for x in (*floats, *losses, *logits) if x is not None]
        return outputs, results

    def _first_pass(self, arguments: Sequence[Any]) -> tuple[Activity, ForwardScope]:
        for _ in range(2):  # A pass that builds layers cannot be repeated, so it is discarded.
            self._context.rewind()
            copies = [tf.identity(x) for x in arguments]
            activity = new_activity([*copies, *self._attach_masks(copies)])
            scope = ForwardScope(activity, arguments)
            self._outputs, results = self._run(copies, activity, scope)
            self.results = [tf.stop_gradient(result) for result in results]
            activity.release()
            if not scope.built and "VarHandleOp" not in activity.side_effects:
                break
        else:
            raise _errors.refusal(
                "creates variables at every call", "Create its layers once, outside it."
            )
        _check_repeatable(activity, scope)
        for argument, copy in zip(arguments, copies, strict=True):
            _private.set_mask(argument, _private.get_mask(copy))  # Attention removes masks.
        return activity, scope

    def take_first_result(self) -> Any:
        """Hands over the output of a block that has just one, and leaves `finish` the losses."""
        self._outputs = None
        return self.results.pop(0)

    def finish(self, results: Sequence[Any]) -> Any:
        """Returns the block's outputs and adds its losses, with `results` in place of its own."""
        outputs, self._outputs, self.results = self._outputs, None, []
        given = iter(results)
        parts = tf.nest.flatten(outputs, expand_composites=True)
        parts = [next(given) if is_differentiable(part) else part for part in parts]
        replaced = tf.nest.pack_sequence_as(outputs, parts, expand_composites=True)
        losses = [next(given) for _ in self._loss_layers]
        for old, new in zip(tf.nest.flatten(outputs), tf.nest.flatten(replaced), strict=True):
            if tf.is_tensor(old):
                _private.set_mask(new, _private.get_mask(old))
            if _private.get_logits(old) is not None:
                _private.set_logits(new, next(given))
        for layer, left, loss in zip(self._loss_layers, self._losses_left, losses, strict=True):
            if left:
                layer.add_loss(loss)
        return replaced

    def replay(
        self, arguments: Sequence[Any], wanted: Sequence[bool], cotangents: Sequence[Any]
    ) -> Replay:
        """Runs the block again and differentiates it.

        Args:
            arguments: The values of the tensor arguments.
            wanted: Whether each argument needs a gradient.
            cotangents: The gradient of each result, or `None`.
        """
        count = len(self._variable_ids)
        copies = after(cotangents, [*arguments, *self.sources[:count]])
        roots = [closure.roots() for closure in self._closures]
        groups = [[copy] for copy in copies] + roots
        flags = [*wanted, *self._wanted]
        watched = [group if flag else [] for group, flag in zip(groups, flags, strict=True)]

        activity = new_activity([*copies, *self._attach_masks(copies[: len(arguments)])])
        snapshots = dict(zip(self._variable_ids, copies[len(arguments) :], strict=True))
        scope = ReplayScope(activity, snapshots)
        with (
            self._context.restored(),
            _private.losses_kept(self._loss_layers),
            tf.GradientTape(watch_accessed_variables=False) as tape,
        ):
            tape.watch(watched)
            aliases = [[_private.captured(root) for root in group] for group in roots]
            results = self._run(copies[: len(arguments)], activity, scope)[1]
        self._check_same(activity, scope, aliases, results)

        factor = self._nan_if_variables_changed()
        used = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]
        seeds = [cotangents[index] for index in used]
        if factor is not None:
            seeds = [seed * tf.cast(factor, seed.dtype) for seed in seeds]
        found = tape.gradient([results[index] for index in used], watched, seeds)
        gradients = [add_gradients(group) for group in found]
        return Replay(results, gradients[: len(arguments)], gradients[len(arguments) :])

    def _check_same(
        self, activity: Activity, scope: ReplayScope, aliases: list[list[Any]], results: list[Any]
    ) -> None:
        if (list(scope.variables), list(scope.writes)) != (self._variable_ids, self._written_ids):
            raise _errors.changed_between_passes("read or assigned other variables")
        first_alias = {id(alias): id(group[0]) for group in aliases for alias in group}
        seen = dict.fromkeys(first_alias.get(id(c.tensor)) for c in activity.closures)
        if list(seen) != list(dict.fromkeys(first_alias[id(group[0])] for group in aliases)):
            raise _errors.changed_between_passes("used other tensors from outside")
        # A layer may take another route to the same result when other tensors are watched.
        comparable = activity.kinds == self._op_kinds
        if comparable and not _pairwise(_equal, self._constants, activity.constants):
            raise _errors.changed_between_passes("used other constants or `tf.Variable` values")
        if not _pairwise(lambda shape, x: shape.is_compatible_with(x.shape), self._shapes, results):
            raise _errors.changed_between_passes("returned other shapes")

    def _nan_if_variables_changed(self) -> Any:
        """Guards variables that the block reads directly, which no snapshot can stand in for."""
        checks = []
        values = self.sources[len(self._variable_ids) :]
        for closure, before in zip(self._closures, values, strict=True):
            if closure.tensor.dtype == tf.resource and before.dtype != tf.resource:
                now = tf.raw_ops.ReadVariableOp(resource=closure.origin, dtype=before.dtype)
                checks.append(tf.reduce_all((now == before) | (before != before)))
        if not checks:
            return None
        unchanged = functools.reduce(tf.logical_and, checks)
        error = _errors.refusal(
            "reads a `tf.Variable`, or a variable inside a `tf.function`, that changed before the "
            "gradient was taken",
            "Use a `keras.Variable` outside any inner `tf.function`, or assign it later.",
        )
        with tf.control_dependencies([tf.debugging.Assert(unchanged, [str(error)])]):
            return tf.where(unchanged, 1.0, np.nan)  # XLA drops the assertion.


def tensor_arguments(args: Any, kwargs: Any) -> list[Any]:
    """Returns the distinct dense tensors among the arguments. Others count as closures."""
    leaves = tf.nest.flatten((args, kwargs))
    return list({id(leaf): leaf for leaf in leaves if _is_dense(leaf)}.values())


def is_wanted(tensor: Any) -> bool:
    """Whether a gradient may be asked for. A graph can be differentiated after it is traced."""
    return is_differentiable(tensor) and (
        not tf.executing_eagerly() or _private.is_differentiated(tensor)
    )


def needs_no_gradient() -> bool:
    """Whether a block called now will never be differentiated, and so can simply run."""
    return _private.in_symbolic_scope() or (tf.executing_eagerly() and not _private.any_tape())


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and leaf.dtype != tf.resource


def _kept(leaf: Any) -> Any:
    if _is_dense(leaf):
        return _TENSOR
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _read(leaf: Any) -> Any:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, keras.Variable | tf.Variable) else leaf


def _value_of(closure: Any) -> Any:
    dtype = _private.variable_dtype(closure) if closure.dtype == tf.resource else None
    return closure if dtype is None else tf.raw_ops.ReadVariableOp(resource=closure, dtype=dtype)


def _pairwise(agree: Callable[[Any, Any], bool], first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(agree, first, second))


def _equal(first: Any, second: Any) -> bool:
    if first.dtype in (tf.resource, tf.variant, tf.string):
        return True
    return np.asarray(first.numpy()).tobytes() == np.asarray(second.numpy()).tobytes()


def _check_repeatable(activity: Activity, scope: ForwardScope) -> None:
    if activity.side_effects:
        raise _errors.side_effects(activity.side_effects)
    handles = [c for c in activity.closures if c.tensor.dtype == tf.resource]
    for key in scope.writes if handles else ():
        variable = scope.variables[key]
        if any(c.origin is _private.backing_variable(variable).handle for c in handles):
            raise _errors.refusal(
                f"assigns `{variable.path}` and also reads it inside a `tf.function`",
                "Remove the inner `tf.function`.",
            )
    # A constant that a tape follows is the unannounced read of a variable.
    values = (_value_of(closure.tensor) for closure in handles if activity.constants)
    known = [(value.dtype, value.shape) for value in values]
    for constant in activity.constants:
        if _private.is_recorded([constant]) and (constant.dtype, constant.shape) not in known:
            raise _errors.refusal(
                "reads a non-trainable `tf.Variable` that a tape watches",
                "Pass its value as an argument.",
            )
