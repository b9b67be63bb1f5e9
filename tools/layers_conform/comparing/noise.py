"""Reads a random layer's noise out of it, by probing it from a fixed seed state."""

import copy
import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from layers_conform.cases.case import Case, Values
from layers_conform.cases.reference import Noise, evaluate, noise_method, some_noise
from layers_conform.errors import Unsuitable, Violation
from layers_conform.seam.subject import Run, Subject
from layers_specs import Array
from layers_specs._declare.kinds import with_offer

# The outputs on some inputs, and the gradients of their sum.
Response = tuple[list[Array], Values]


def is_noisy(case: Case) -> bool:
    """Whether the reference's outputs or noise nearly always differ between two draws."""
    if case.spec.is_stand_in and case.spec.kind == "layer":
        return True
    if case.spec.has_noise:
        draws = [list((some_noise(case, f"trial {i}") or {}).values()) for i in range(4)]
    else:
        draws = [evaluate(case, seed=seed).outputs for seed in range(4)]
    return len({b"".join(np.asarray(a).tobytes() for a in draw) for draw in draws}) == len(draws)


def recover_noise(subject: Subject, run: Run, outputs_like: list[Array]) -> Noise:
    """Returns the noise of the run that starts from the instance's remembered state.

    Afterwards the instance is in the state that such a run leaves.
    """
    case = subject.case
    if not (case.spec.has_noise and case.training):
        return None
    ones = [np.ones(output.shape) for output in outputs_like]

    def respond(inputs: Values) -> Response:
        subject.restore_state()
        seen = run(inputs, ones)
        return seen.outputs, seen.gradients

    return _recovered(case, noise_method(case, "recover_noise"), respond, outputs_like)


def recover_successive_noise(
    subject: Subject, run: Run, outputs_like: list[Array], count: int
) -> list[Values]:
    """Returns the noise of `count` successive runs.

    A spec's probes are mostly the same for each run. So each goes through all the runs at once,
    and what the reference says of it is worked out once.
    """
    case = subject.case
    ones = [np.ones(output.shape) for output in outputs_like]
    calls = subject.framework.successive(subject, run, ones, count)

    @_remembering
    def all_responses(inputs: Values) -> list[Response]:
        subject.restore_state()
        return calls(inputs)

    def respond(index: int, inputs: Values) -> Response:
        response: Response = all_responses(inputs)[index]
        return response

    reference = case.spec.definition(**case.options)
    remembered = _remembering(reference.call)
    reference.call = functools.wraps(remembered)(lambda *a, **k: copy.deepcopy(remembered(*a, **k)))
    method = with_offer(reference.recover_noise, {"weights": case.weights, "mask": case.mask})
    return [
        _recovered(case, method, functools.partial(respond, index), outputs_like)
        for index in range(count)
    ]


def _remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    """`functools.cache` for arguments that hold arrays."""
    results: dict[bytes, Any] = {}

    @functools.wraps(function)
    def remembered(*args: Any, **kwargs: Any) -> Any:
        if (key := pickle.dumps((args, kwargs))) not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return remembered


def _recovered(
    case: Case,
    method: Callable[..., Any],
    respond: Callable[[Values], Response],
    outputs_like: list[Array],
) -> Values:
    spec = case.spec
    argument, pattern = next(iter(spec.tensors.items()))
    keys = [key for key, slot in case.slots.items() if slot.argument == argument]

    is_probing = False  # From then on, an error may be the target's.

    def probe(inputs: Any) -> tuple[Any, Any]:
        nonlocal is_probing
        is_probing = True
        arrays = map(np.asarray, inputs if pattern.is_list else [inputs])
        found, by_key = respond({**case.inputs, **dict(zip(keys, arrays, strict=True))})
        shapes, due = ([output.shape for output in side] for side in (found, outputs_like))
        if shapes != due:
            raise Violation(f"The outputs have shapes {shapes}, not {due}.")
        outputs = [output.astype(np.float64) for output in found]
        gradients = [by_key[key].astype(np.float64) for key in keys if key in by_key]
        return (
            outputs if spec.returns and spec.returns.is_list else outputs[0],
            gradients if pattern.is_list else next(iter(gradients), None),
        )

    try:
        return dict(method(probe, case.arguments()[argument]))
    except NotImplementedError as error:
        if not is_probing:
            raise Unsuitable(f"The spec cannot read this case's noise. {error}") from error
        raise
