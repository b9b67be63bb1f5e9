"""One call of a block, kept in a form that can be run again and differentiated."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.private_keras.attachments import get_mask, set_mask
from layers_lib._backends.private_keras.calls import CallContext, in_symbolic_scope, losses_kept
from layers_lib._backends.tensorflow import private
from layers_lib._backends.tensorflow.recomputation import refusals
from layers_lib._backends.tensorflow.recomputation.activity import Activity, Key, new_activity
from layers_lib._backends.tensorflow.recomputation.gradients import (
    add_gradients,
    after,
    is_differentiable,
    with_gradient,
)
from layers_lib._backends.tensorflow.recomputation.state import ForwardScope, ReplayScope
from layers_lib._backends.tensorflow.recomputation.structures import (
    Arguments,
    Outputs,
    tensor_arguments,
)
from layers_lib._core.bindings import Bindings
from layers_lib._core.replay import changed_between_passes, refusal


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


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One run of a block. `results` are the tensors of its outputs, then its added losses."""

    activity: Activity
    scope: Any
    outputs: Outputs
    results: list[Any]

    def summary(self) -> refusals.Summary:
        return refusals.Summary(
            variables=(list(self.scope.variables), list(self.scope.writes)),
            shapes=[result.shape for result in self.results],
            activations=self.outputs.activations,
            results=[self.activity.digest(result) for result in self.results],
            computed=self.activity.computed,
        )


class Recording:
    """Runs `fn(*args, **kwargs)` once, commits its updates, and keeps what a replay needs.

    The tensor arguments are not kept: the caller holds or reconstructs them.

    A block can also leave a tensor on a layer, in a list or in an object that it returns. In a
    graph that tensor keeps its history. In eager mode the history is released, so its gradient is
    set aside for the replay, and one more result, of no value, tells the tape that there is one.

    Attributes:
        sources: All other tensors that the results depend on: variables' values, then closures.
        results: The tensors of the outputs, then the added losses, then in eager mode that last
            one, all cut off from every tape. `finish` releases them.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, *, with_logits: bool = True
    ) -> None:
        self._fn, self._with_logits = fn, with_logits
        self._arguments = Arguments(args, kwargs)
        self._context = CallContext()
        arguments = tensor_arguments(args, kwargs)
        first = self._first_pass(arguments)
        activity, scope = first.activity, first.scope
        self._first = first.summary()
        self._activity: Any = activity
        self._outputs: Any = first.outputs
        self._closures = activity.closures
        self._loss_layers = [layer for layer, _ in scope.added_losses]
        self._losses_left = [any(x is y for y in scope.losses) for _, x in scope.added_losses]
        self._variable_ids = list(scope.variables)
        self.sources = [scope.first_values[key] for key in self._variable_ids]
        self.sources += [closure.value() for closure in self._closures]
        self._wanted = [is_wanted(source) for source in self.sources]
        self._orders = [private.gradient_order(x) for x in (*arguments, *self.sources)]
        self._set_aside: dict[Key, Any] = {}
        if tf.executing_eagerly():
            self.results.append(tf.constant(0.0))
        for key, value in scope.writes.items():
            scope.variables[key].assign(value)

    def _run(self, tensors: Sequence[Any], activity: Activity, scope: Any) -> _Pass:
        args, kwargs = self._arguments.filled(tensors)
        with activity.watching(), scope:
            outputs = Outputs(self._fn(*args, **kwargs), with_logits=self._with_logits)
            losses = [loss for _, loss in scope.added_losses]
            # The identity shows the watcher a closure that is returned as it is.
            results = [tf.identity(x) for x in (*outputs.tensors, *losses)]
        return _Pass(activity, scope, outputs, results)

    def _first_pass(self, arguments: Sequence[Any]) -> _Pass:
        for _ in range(2):  # A pass that builds layers cannot be repeated, so it is discarded.
            self._context.rewind()
            self._bindings = Bindings()
            tensors, masks = self._arguments.dressed([tf.identity(x) for x in arguments])
            activity = new_activity([*tensors, *masks])
            scope = ForwardScope(activity, arguments)
            with self._bindings.noting(self._fn, *self._arguments.callables()):
                first = self._run(tensors, activity, scope)
            self.results = [tf.stop_gradient(result) for result in first.results]
            activity.release()
            if not scope.built and "VarHandleOp" not in activity.side_effects:
                break
        else:
            raise refusal("creates variables at every call", "Create its layers once, outside it.")
        refusals.check_repeatable(activity, [scope.variables[key] for key in scope.writes])
        for argument, tensor in zip(arguments, tensors, strict=True):
            set_mask(argument, get_mask(tensor))  # Attention removes masks.
        return first

    def take_output(self) -> Any:
        """Hands over the output of a block that has just one, and leaves `finish` the rest."""
        output, cut_off, self._outputs = self._outputs.value, self.results.pop(0), None
        return cut_off if tf.executing_eagerly() else output

    def left_behind(self) -> list[Any]:
        """Returns the tensors of the first pass that have no gradient until `finish`."""
        return list(self._activity.survivors().values())

    def finish(self, results: Sequence[Any]) -> Any:
        """Returns the block's outputs and adds its losses, with `results` in place of its own."""
        given = iter(results)
        outputs = None if self._outputs is None else self._outputs.replaced(given)
        for layer, left in zip(self._loss_layers, self._losses_left, strict=True):
            loss = next(given)
            if left:
                layer.add_loss(loss)
        self._outputs, self.results = None, []
        for key, tensor in self._activity.survivors().items():
            private.record_as_copy(tensor, results[-1], functools.partial(self._set_aside_for, key))
        self._activity = None
        return outputs

    def _set_aside_for(self, key: Key, cotangent: Any) -> Any:
        self._set_aside[key] = tf.convert_to_tensor(cotangent)
        return tf.constant(0.0)

    def replay(
        self, arguments: Sequence[Any], wanted: Sequence[bool], cotangents: Sequence[Any]
    ) -> Replay:
        """Runs the block again and differentiates it.

        Args:
            arguments: The values of the tensor arguments.
            wanted: Whether each argument needs a gradient.
            cotangents: The gradient of each result, or `None`.
        """
        values = [*arguments, *self.sources[: len(self._variable_ids)]]
        copies = after(cotangents, values)
        groups = [[copy] for copy in copies] + [closure.roots() for closure in self._closures]
        flags = [*wanted, *self._wanted]
        watched = [group if flag else [] for group, flag in zip(groups, flags, strict=True)]
        set_aside, self._set_aside = self._set_aside, {}
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            again = self._later_pass(copies, set_aside)
        # A layer may take another route to the same result when other tensors are watched.
        is_same = self._first.is_repeated_by(again.summary())
        if not (is_same or self._first.is_repeated_by(self._watched_as_at_first(values).summary())):
            raise changed_between_passes("ran other ops, or used other constants")
        if set_aside.keys() - again.activity.found.keys():
            raise refusal(
                "keeps a tensor whose gradient is needed, and which its replay did not make",
                "Return that tensor.",
            )

        pairs = list(zip(again.results, cotangents, strict=False))
        pairs += [(again.activity.found[key], cotangent) for key, cotangent in set_aside.items()]
        targets = [target for target, seed in pairs if seed is not None]
        seeds = [seed for _, seed in pairs if seed is not None]
        before = self.sources[len(self._variable_ids) :]
        if (factor := refusals.nan_if_variables_changed(self._closures, before)) is not None:
            seeds = [seed * tf.cast(factor, seed.dtype) for seed in seeds]
        gradients = [add_gradients(group) for group in tape.gradient(targets, watched, seeds)]
        return Replay(again.results, gradients[: len(arguments)], gradients[len(arguments) :])

    def _later_pass(self, values: Sequence[Any], sought: Any = ()) -> _Pass:
        """Runs the block on `values`: its tensor arguments, then the snapshots of its variables."""
        count = len(values) - len(self._variable_ids)
        tensors, masks = self._arguments.dressed(values[:count])
        activity = new_activity([*tensors, *masks], sought)
        for closure in self._closures:
            for root in closure.roots():
                activity.origins[id(private.captured(root))] = closure.origin
        scope = ReplayScope(activity, dict(zip(self._variable_ids, values[count:], strict=True)))
        with (
            self._context.restored(),
            self._bindings.restored(),
            losses_kept(self._loss_layers),
        ):
            again = self._run(tensors, activity, scope)
        if any(id(closure.tensor) not in activity.origins for closure in activity.closures):
            raise changed_between_passes("used other tensors from outside")
        return again

    def _watched_as_at_first(self, values: Sequence[Any]) -> _Pass:
        """Runs the block under tapes like those of the first pass, and so by the same route."""
        copies = [
            tf.stop_gradient(x) if private.gradient_order(x) > order else tf.identity(x)
            for x, order in zip(values, self._orders, strict=False)
        ]
        groups = [[copy] for copy in copies] + [closure.roots() for closure in self._closures]
        with (
            tf.GradientTape(watch_accessed_variables=False) as once,
            tf.GradientTape(persistent=True, watch_accessed_variables=False) as often,
        ):
            for group, order in zip(groups, self._orders, strict=True):
                if order > private.gradient_order(group[0]):
                    (once if order == 1 else often).watch(group)
            return self._later_pass(copies)


def is_wanted(tensor: Any) -> bool:
    """Whether a gradient may be asked for. A graph can be differentiated after it is traced."""
    return is_differentiable(tensor) and (
        not tf.executing_eagerly() or private.gradient_order(tensor) > 0
    )


def needs_no_gradient() -> bool:
    """Whether a block called now will never be differentiated, and so can simply run."""
    return in_symbolic_scope() or (tf.executing_eagerly() and not private.any_tape())


@tf.autograph.experimental.do_not_convert
def call_recomputed(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns `fn(*args, **kwargs)`, whose gradient calls `fn` again."""
    if needs_no_gradient():
        return fn(*args, **kwargs)
    arguments = tensor_arguments(args, kwargs)
    wanted = [is_wanted(argument) for argument in arguments]
    recording = Recording(fn, args, kwargs)

    def backward(cotangents: list[Any]) -> list[Any]:
        replay = recording.replay(arguments, wanted, cotangents)
        return replay.argument_gradients + replay.source_gradients

    sources = arguments + recording.sources
    return recording.finish(with_gradient(recording.results, sources, backward))
