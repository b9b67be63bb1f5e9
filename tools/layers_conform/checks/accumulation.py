"""Checks long sums in 16 bits, which are right only if they are added up in more.

A bfloat16 sum of ones stops growing at 256, and a float16 one at 2,048. Terms of both signs would
hide that, so the inputs and the incoming gradients are shifted to be mostly positive.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from layers_conform.cases.case import Axis, Case
from layers_conform.cases.drawing import size_of
from layers_conform.cases.growing import growing_axes, grown, label, with_a_small_batch
from layers_conform.cases.ladder import Ladder
from layers_conform.cases.precision import MIXED_BFLOAT16, MIXED_FLOAT16, Policy, largest
from layers_conform.cases.reference import Expected, evaluate_checked, evaluate_derived
from layers_conform.comparing.agreement import compare_outputs
from layers_conform.comparing.refusals import is_documented, unless_declined
from layers_conform.comparing.slopes import compare_gradients, gradients_agree, random_cotangents
from layers_conform.errors import Unsuitable, Violation
from layers_conform.seam.subject import Observed, Subject
from layers_conform.trial import Trial, own_words
from layers_specs import Array

# The largest takes more than 256 blocks of 256. A float16 sum of that many would overflow.
_SIZES = {MIXED_BFLOAT16: (301, 1111, 8209, 70001), MIXED_FLOAT16: (301, 1111, 4501)}
_FEWER_SIZES = {MIXED_BFLOAT16: (1111,)}
_SHIFT = 1.0
_SECONDS, _MEMORY = 2.0, 2**28


def check(trial: Trial) -> None:
    training = {"training": False} if trial.spec.has_noise else {}
    for policy, sizes in (_FEWER_SIZES if trial.is_library else _SIZES).items():
        with trial.circumstance(trial.words_for(policy)):
            body = functools.partial(_on_each_axis, trial, policy, sizes)
            trial.for_cases(1, body, rules=training, shrink=False)


def _on_each_axis(trial: Trial, policy: Policy, sizes: Sequence[int], case: Case) -> None:
    evaluate_checked(case)
    case, ladder = with_a_small_batch(case), Ladder(_SECONDS, _MEMORY)

    def step(axis: Axis, size: int) -> int:
        with ladder.weighing():
            large = policy.rounded(_shifted(grown(case, axis, size)))
            try:
                expected = evaluate_derived(large)
            except trial.framework.refusals as error:  # `sizes` judges that.
                raise Unsuitable(own_words(error)[:200]) from error
        with unless_declined(trial, f"a long {label(axis)} in {policy.compute_dtype}"):
            _compare(trial, policy, large, axis, expected)
        return size_of(large, axis)

    for axis in growing_axes(case, trial.pinned):
        with trial.if_suitable():
            ladder.climb(sizes, functools.partial(step, axis))


def _shifted(case: Case) -> Case:
    free = [
        k for k in case.keys("float") if case.slots[k].argument not in case.spec.declared.bounded
    ]
    values = {key: np.asarray(case.values[key] + _SHIFT) for key in free}
    return case.with_values(values, f"{case.note}, around {_SHIFT:g}")


def _compare(trial: Trial, policy: Policy, case: Case, axis: Axis, expected: Expected) -> None:
    if max(map(largest, expected.outputs)) > min(policy.largest / 4, 1e18):
        raise Unsuitable("The outputs are too large for the dtype.")
    trial.case = case
    subject, cotangents = trial.loaded(case, policy), None
    # Gradients that sum many positive terms overflow float16, however they are added.
    if case.spec.differentiable and policy is MIXED_BFLOAT16:
        cotangents = random_cotangents(case, expected, policy, mean=_SHIFT)
    try:
        observed = subject.run(case.inputs, cotangents)
    except Exception as error:
        if is_documented(trial, error):
            raise Unsuitable(own_words(error)[:200]) from error
        raise
    compare_outputs(trial, case, policy, None, observed.outputs, expected)
    if cotangents and not gradients_agree(case, policy, None, observed, cotangents):
        _compare_gradients(trial, subject, axis, observed, cotangents)


def _compare_gradients(
    trial: Trial, subject: Subject, axis: Axis, observed: Observed, cotangents: list[Array]
) -> None:
    """The frameworks' own layers add up a weight's gradient in 16 bits.

    So a gradient that is summed over the long axis fails only where a plain version has it right.
    """
    case, policy = subject.case, subject.policy
    summed = [key for key in case.keys("float", "weight") if axis not in case.slots[key].axes]

    def compare(seen: Observed, keys: list[str]) -> None:
        compare_gradients(trial, case, policy, None, seen, cotangents, steps=(1e-6,), keys=keys)

    compare(observed, [key for key in case.keys("float") if key not in summed])
    if case.spec.plain_version:
        try:
            compare(observed, summed)
        except Violation:
            if _holds(lambda: compare(_plainly(subject, cotangents), summed)):
                raise


def _plainly(like: Subject, cotangents: list[Array]) -> Observed:
    plain = type(like)(like.framework, like.case.spec.plain_version, like.case, like.policy)
    return plain.build().load().run(like.case.inputs, cotangents)


def _holds(comparison: Callable[[], None]) -> bool:
    try:
        comparison()
    except Exception:  # A plain version need not run in 16 bits.
        return False
    return True
