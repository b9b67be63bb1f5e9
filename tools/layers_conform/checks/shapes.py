"""Checks that sizes may be unknown, and that symbolic shapes are right."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from layers_conform.cases.case import Axis, Case
from layers_conform.cases.drawing import resized, size_of
from layers_conform.cases.reference import Expected, evaluate_checked, evaluate_derived
from layers_conform.checks.agreement import run_and_compare
from layers_conform.checks.refusals import REFUSALS, is_documented
from layers_conform.errors import Unsuitable
from layers_conform.running.instance import Instance, Run, Tensors
from layers_conform.running.modes import through
from layers_conform.trial import Trial


def shapes(trial: Trial) -> None:
    count = 1 if trial.spec.declared.random else 4
    trial.for_cases(count, lambda case: _unknown_sizes(trial, case))
    if trial.spec.kind in ("layer", "function") and trial.spec.tensors:
        trial.for_cases(6, lambda case: _symbolic(trial, case))
    if trial.spec.kind == "layer":
        trial.for_cases(20, lambda case: _refuses_other_depth(trial, case))
    if trial.spec.kind == "layer" and trial.own:
        trial.for_cases(
            16, lambda case: _refuses_rank_early(trial, case), where=lambda c: c.weights
        )
        if trial.spec.options:
            trial.for_cases(4, lambda case: _refuses_rank_early(trial, case), where=_hides_its_rank)


def _hides_its_rank(case: Case) -> bool:
    """Whether only its weights tell the rank, and no option with an entry for each axis does."""
    return bool(case.weights) and not any(isinstance(v, tuple) for v in case.options.values())


def free_axes(case: Case) -> set[Axis]:
    """The axes that can grow without changing the weights, the options or any other axis.

    The last axis of a float tensor holds features, and is always known.
    """
    axes = {axis for key in case.inputs for axis in case.slots[key].axes if axis}
    axes -= {axis for key in case.keys("float") for axis in case.slots[key].axes[-1:]}
    free = set()
    for axis in axes:
        with contextlib.suppress(Unsuitable, ValueError):
            larger = resized(case, {axis: 2 * size_of(case, axis)})
            evaluate_derived(larger)
            same_options = repr(larger.options) == repr(case.options)
            if same_options and _known_sizes(larger, {axis}) == _known_sizes(case, {axis}):
                free.add(axis)
    return free


def _known_sizes(case: Case, unknown: set[Axis]) -> dict[str, list[int | None]]:
    sizes = {}
    for key, value in case.values.items():
        axes = case.slots[key].axes or (None,) * value.ndim
        sizes[key] = [None if a in unknown else n for a, n in zip(axes, value.shape, strict=True)]
    return sizes


def symbolic_inputs(instance: Instance, unknown: set[Axis]) -> Tensors:
    sizes = _known_sizes(instance.case, unknown)
    return {
        key: keras.KerasTensor(sizes[key], tensor.dtype.name)
        for key, tensor in instance.tensors().items()
    }


def traced_once(instance: Instance, symbolic: Tensors) -> Run:
    """Runs one graph, traced for the shapes of `symbolic`, whatever sizes it is then given."""
    specs = {key: tf.TensorSpec(each.shape, each.dtype) for key, each in symbolic.items()}
    traces: dict[bool, Any] = {}

    def step(tensors: Tensors, cotangents: Any) -> Tensors:
        wanted = cotangents is not None
        if wanted not in traces:
            like = wanted and [tf.TensorSpec([None] * c.shape.rank, c.dtype) for c in cotangents]
            function = tf.function(instance.forward_and_backward)
            traces[wanted] = function.get_concrete_function(specs, like or None)
        return dict(traces[wanted](tensors, cotangents))

    return through(instance, step)


def _unknown_sizes(trial: Trial, case: Case) -> None:
    """One trace, from a layer that was built on unknown sizes, must serve two sizes."""
    unknown = free_axes(case)
    larger = resized(case, {axis: 2 * size_of(case, axis) for axis in unknown}, "at a second size")
    instance = Instance(trial.target, case)
    symbolic = symbolic_inputs(instance, unknown)
    instance.build(symbolic).load()
    run = traced_once(instance, symbolic)
    with trial.circumstance(f"traced for { ({k: list(v.shape) for k, v in symbolic.items()}) }"):
        for each in (case, larger):
            trial.case = instance.case = each
            run_and_compare(trial, instance, run, evaluate_derived(each), gradients=True)


def _refuses_other_depth(trial: Trial, case: Case) -> None:
    """A built layer must not find some way to apply its weights to inputs that need others."""
    depth = case.first_axes[-1] if case.first_axes else None
    if depth is None or size_of(case, depth) < 2:
        raise Unsuitable
    deeper = resized(case, {depth: 2 * size_of(case, depth)}, "on a layer built for half the depth")
    if [w.shape for w in deeper.weights.values()] == [w.shape for w in case.weights.values()]:
        raise Unsuitable
    instance = Instance(trial.target, case).build()
    trial.case = instance.case = deeper
    refused = _refuses(trial, lambda: instance.apply(instance.tensors(), training=False))
    trial.require(refused, "It takes inputs that its weights do not fit. Give it an `input_spec`.")
    if trial.own:
        symbolic = deeper.arguments(symbolic_inputs(instance, set()))
        refused = _refuses(trial, lambda: instance.call(symbolic))
        trial.require(refused, "It joins a model in which its weights do not fit.")


def _refuses_rank_early(trial: Trial, case: Case) -> None:
    """If its weights do not fit inputs with one more axis, no model may be made of them."""
    instance = Instance(trial.target, case).build()
    tensors = {key: tensor[None] for key, tensor in instance.tensors().items()}
    if not _refuses(trial, lambda: instance.apply(tensors, training=False)):
        raise Unsuitable
    symbolic = {key: keras.KerasTensor(t.shape, t.dtype.name) for key, t in tensors.items()}
    refused = _refuses(trial, lambda: instance.call(case.arguments(symbolic)))
    trial.require(refused, "It joins a model on a rank that it cannot run. Set `InputSpec.ndim`.")


def _refuses(trial: Trial, action: Callable[[], Any]) -> bool:
    """Whether `action` raises what Keras, TensorFlow or the spec says of a bad shape."""
    try:
        action()
    except Exception as error:
        if not (isinstance(error, REFUSALS) or is_documented(trial, error)):
            error.add_note("instead of a ValueError for an input that its weights do not fit")
            raise
        return True
    return False


def _symbolic(trial: Trial, case: Case) -> None:
    expected = evaluate_checked(case)
    for unknown in (set(), free_axes(case)):
        instance = Instance(trial.target, case)
        inputs = symbolic_inputs(instance, unknown)
        if case.spec.declared.random:  # A functional model cannot own a function's generator.
            instance.options["seed"] = case.seed
        try:
            outputs = keras.tree.flatten(instance.call(case.arguments(inputs)))
        except (ValueError, TypeError) as error:
            if instance.object is None and not trial.is_library and "KerasTensor" in str(error):
                raise Unsuitable from error  # A plain TensorFlow function need not take one.
            raise
        dtypes = [o.dtype.name for o in instance.apply(instance.tensors(), training=False)[0]]
        found = [output.dtype for output in outputs]
        trial.require(found == dtypes, f"The symbolic outputs are {found}, but run as {dtypes}.")
        due = _output_sizes(case, unknown, expected)
        _compare(trial, "The symbolic call", [output.shape for output in outputs], due)
        if instance.object is not None and len(case.spec.tensors) == 1:
            shape = next(iter(case.arguments({k: v.shape for k, v in inputs.items()}).values()))
            with contextlib.suppress(NotImplementedError):  # Keras then traces `call` instead.
                computed = instance.object.compute_output_shape(shape)
                several = case.spec.returns is not None and case.spec.returns.is_list
                _compare(trial, "`compute_output_shape`", computed if several else [computed], due)


def _output_sizes(case: Case, unknown: set[Axis], expected: Expected) -> list[list[set[Any]]]:
    """For each output axis, the sizes that a symbolic shape may give it."""
    larger = resized(case, {axis: 4 * size_of(case, axis) for axis in unknown})
    pairs = zip(expected.outputs, evaluate_derived(larger).outputs, strict=True)
    return [
        [
            {None} if size != other else {size, None} if unknown and axis < a.ndim - 1 else {size}
            for axis, (size, other) in enumerate(zip(a.shape, b.shape, strict=True))
        ]
        for a, b in pairs
    ]


def _compare(trial: Trial, what: str, found: list[Any], due: list[list[set[Any]]]) -> None:
    fits = len(found) == len(due) and all(
        len(shape) == len(sizes) and all(n in ok for n, ok in zip(shape, sizes, strict=True))
        for shape, sizes in zip(found, due, strict=True)
    )
    shown = [[max(ok, key=lambda n: n is not None) for ok in sizes] for sizes in due]
    trial.require(fits, f"{what} gives the shapes {[list(s) for s in found]}, not {shown}.")
