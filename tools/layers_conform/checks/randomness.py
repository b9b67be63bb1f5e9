"""Checks of noise: its distribution, its freshness and its seeding."""

import functools
from collections.abc import Iterator

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.distributions import widest_gap
from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import evaluate_checked, noise_method
from layers_conform.comparing.agreement import compare_samples
from layers_conform.comparing.noise import is_noisy, recover_successive_noise
from layers_conform.comparing.repetition import Sameness, same_run
from layers_conform.errors import Unsuitable
from layers_conform.seam.framework import eager
from layers_conform.seam.subject import Mode, Observed, Run, Subject
from layers_conform.trial import Trial
from layers_conform.unspecified.noise import unspecified_noise

_DRAWS = 600
_REFERENCE_DRAWS = 3000
# The chance that two runs of this many calls agree by luck is negligible, even for a coin.
_CALLS = 32


def check(trial: Trial) -> None:
    spec = trial.spec
    training = {"training": True} if spec.kind == "layer" else {}
    if spec.has_noise or spec.declared.random:
        ways = trial.framework.compiled or {"": eager}
        for number, (words, mode) in enumerate(ways.items()):
            with trial.circumstance(words):
                body = functools.partial(_distribution, trial, mode)
                trial.for_cases(1 if number else 4, body, rules=training, where=is_noisy)
    if spec.is_stand_in:
        unspecified_noise(trial)
    trial.for_cases(2, lambda case: _seeding(trial, case), rules=training, where=is_noisy)


def _distribution(trial: Trial, mode: Mode, case: Case) -> None:
    subject = trial.loaded(case)
    if case.spec.has_noise:
        _noise_distribution(trial, subject, mode(subject))
    else:
        compare_samples(trial, subject, mode(subject), _DRAWS)


def _noise_distribution(trial: Trial, subject: Subject, run: Run) -> None:
    case = subject.case
    ours = recover_successive_noise(subject, run, evaluate_checked(case).outputs, _DRAWS)
    draw, rng = noise_method(case, "draw_noise"), case.rng("draws")
    theirs = [draw(rng, case.input_shape) for _ in range(_REFERENCE_DRAWS)]
    actual, expected = (
        {k: np.stack([d[k] for d in side]) for k in theirs[0]} for side in (ours, theirs)
    )
    for name, draws in actual.items():
        trial.require(
            draws.shape[1:] == expected[name].shape[1:],
            f"`recover_noise` and `draw_noise` give {name} different shapes.",
        )
    slack = 16 * FLOAT32.roundoff * max(largest(v.astype(float)) for v in expected.values())
    gap = widest_gap(actual, expected, slack)
    trial.within(f"Over {_DRAWS} calls, {gap.what} is not the declared one.", gap.size, gap.bound)


def _calls(trial: Trial, case: Case, seed: int | None) -> Iterator[Observed]:
    """The outputs and gradients of successive calls to a new instance with this seed."""
    run = trial.seeded(case, seed).run
    like = run(case.inputs, None).outputs
    ramps = [np.arange(1.0, o.size + 1).reshape(o.shape) for o in like]
    cotangents = ramps if case.spec.differentiable else None
    return (run(case.inputs, cotangents) for _ in range(_CALLS))


def _takes_a_seed(trial: Trial, case: Case) -> bool:
    """Outside Keras, the judge seeds the framework's own generator or key."""
    return not trial.is_keras or ("seed" in case.options and bool(trial.target.name("seed")))


def _seeding(trial: Trial, case: Case) -> None:
    subject = trial.seeded(case, None)
    same = Sameness(subject, subject.run)
    calls = functools.partial(_calls, trial, case)

    def draw_alike(seed: int | None, other: int | None) -> bool:
        return all(map(same, calls(seed), calls(other)))

    unseeded_alike = draw_alike(None, None)
    if case.spec.is_stand_in and unseeded_alike:
        raise Unsuitable("Two unseeded instances give the same.")
    trial.require(
        not same.throughout(calls(None)), "Without a seed, every call draws the same noise."
    )
    trial.require(not unseeded_alike, "Two unseeded instances draw alike.")
    if _takes_a_seed(trial, case):
        # 0 is the seed that `seed or default` loses. Each runs alone, as it may seed a global.
        repeats = all(map(same_run, list(calls(0)), calls(0)))
        trial.require(repeats, "Two instances with `seed=0` draw different noise.")
        trial.require(not draw_alike(0, 2**30), "Two seeds draw the same noise.")
        if case.spec.kind == "layer":
            is_stale = same.throughout(calls(0))
            trial.require(not is_stale, "With a seed, every call draws the same noise.")
