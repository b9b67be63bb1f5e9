"""Checks that symbolic shapes are right, and that a shape that does not fit is refused."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from layers_conform.cases.axes import free_axes
from layers_conform.cases.case import Axis, Case
from layers_conform.cases.drawing import resized, size_of
from layers_conform.cases.reference import (
    Expected,
    evaluate_checked,
    evaluate_derived,
)
from layers_conform.comparing.refusals import (
    is_documented,
)
from layers_conform.errors import Unsuitable
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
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


def _refuses_other_depth(trial: Trial, case: Case) -> None:
    """A built layer must not find some way to apply its weights to inputs that need others."""
    depth = case.first_axes[-1] if case.first_axes else None
    if depth is None or size_of(case, depth) < 2:
        raise Unsuitable
    deeper = resized(case, {depth: 2 * size_of(case, depth)}, "on a layer built for half the depth")
    if [w.shape for w in deeper.weights.values()] == [w.shape for w in case.weights.values()]:
        raise Unsuitable
    subject = trial.subject(case).build()
    trial.case = subject.case = deeper
    refused = _refuses(trial, lambda: subject.apply(subject.tensors(), training=False))
    trial.require(refused, "It takes inputs that its weights do not fit. Give it an `input_spec`.")
    if trial.own:
        symbolic = deeper.arguments(subject.symbolic_inputs(set()))
        refused = _refuses(trial, lambda: subject.call(symbolic))
        trial.require(refused, "It joins a model in which its weights do not fit.")


def _refuses_rank_early(trial: Trial, case: Case) -> None:
    """If its weights do not fit inputs with one more axis, no model may be made of them."""
    subject = trial.subject(case).build()
    tensors = {key: tensor[None] for key, tensor in subject.tensors().items()}
    if not _refuses(trial, lambda: subject.apply(tensors, training=False)):
        raise Unsuitable
    symbolic = {key: keras.KerasTensor(t.shape, _dtype(t)) for key, t in tensors.items()}
    refused = _refuses(trial, lambda: subject.call(case.arguments(symbolic)))
    trial.require(refused, "It joins a model on a rank that it cannot run. Set `InputSpec.ndim`.")


def _dtype(tensor: Any) -> str:
    return str(keras.backend.standardize_dtype(tensor.dtype))


def _refuses(trial: Trial, action: Callable[[], Any]) -> bool:
    """Whether `action` raises what Keras, its backend or the spec says of a bad shape."""
    try:
        action()
    except Exception as error:
        if not (isinstance(error, trial.framework.refusals) or is_documented(trial, error)):
            error.add_note("instead of a ValueError for an input that its weights do not fit")
            raise
        return True
    return False


def _symbolic(trial: Trial, case: Case) -> None:
    expected = evaluate_checked(case)
    for unknown in (set(), free_axes(case)):
        subject = trial.subject(case)
        inputs = subject.symbolic_inputs(unknown)
        if case.spec.declared.random:  # A functional model cannot own a function's generator.
            subject.options["seed"] = case.seed
        try:
            outputs = keras.tree.flatten(subject.call(case.arguments(inputs)))
        except (ValueError, TypeError) as error:
            if subject.object is None and not trial.is_library and "KerasTensor" in str(error):
                raise Unsuitable from error  # A plain function need not take one.
            raise
        dtypes = [_dtype(o) for o in subject.apply(subject.tensors(), training=False)[0]]
        found = [output.dtype for output in outputs]
        trial.require(found == dtypes, f"The symbolic outputs are {found}, but run as {dtypes}.")
        due = _output_sizes(case, unknown, expected)
        _compare(trial, "The symbolic call", [output.shape for output in outputs], due)
        if subject.object is not None and len(case.spec.tensors) == 1:
            shape = next(iter(case.arguments({k: v.shape for k, v in inputs.items()}).values()))
            with contextlib.suppress(NotImplementedError):  # Keras then traces `call` instead.
                computed = subject.object.compute_output_shape(shape)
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
