"""Checks of noise: its distribution, its freshness and its seeding."""

import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.cases.distributions import widest_gap
from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import evaluate, evaluate_checked, noise_method, some_noise
from layers_conform.checks.agreement import compare_outputs, compare_samples
from layers_conform.checks.repetition import Sameness, same_run
from layers_conform.checks.unspecified_noise import unspecified_noise
from layers_conform.errors import Unsuitable
from layers_conform.running import modes
from layers_conform.running.instance import Instance, Observed, Run, to_numpy
from layers_conform.running.noise import recover_successive_noise
from layers_conform.trial import Trial

_DRAWS = 600
_REFERENCE_DRAWS = 3000
# The chance that two runs of this many calls agree by luck is negligible, even for a coin.
_CALLS = 32


def randomness(trial: Trial) -> None:
    spec = trial.spec
    training = {"training": True} if spec.kind == "layer" else {}
    if spec.has_noise or spec.declared.random:
        for words, xla, count in (("in a graph", False, 4), ("under XLA", True, 1)):
            with trial.circumstance(words):
                body = functools.partial(_compiled, trial, xla=xla)
                trial.for_cases(count, body, rules=training, where=is_noisy)
    else:
        unspecified_noise(trial)
    trial.for_cases(2, lambda case: _seeding(trial, case), rules=training, where=is_noisy)
    if spec.kind == "layer":
        trial.for_cases(2, lambda case: _quiet_by_default(trial, case), rules={"training": False})


def is_noisy(case: Case) -> bool:
    """Whether the reference's outputs or noise nearly always differ between two draws."""
    if case.spec.self_referential:
        return True
    if case.spec.has_noise:
        draws = [list((some_noise(case, f"trial {i}") or {}).values()) for i in range(4)]
    else:
        draws = [evaluate(case, seed=seed).outputs for seed in range(4)]
    return len({b"".join(np.asarray(a).tobytes() for a in draw) for draw in draws}) == len(draws)


def _compiled(trial: Trial, case: Case, *, xla: bool) -> None:
    instance = Instance(trial.target, case).build().load()
    step = tf.function(instance.forward_and_backward, jit_compile=xla)
    run = modes.through(instance, step)
    if case.spec.has_noise:
        _noise_distribution(trial, instance, step)
    else:
        compare_samples(trial, instance, run, _DRAWS)
    if xla and _takes_a_seed(trial, case) and _promises_wide_seeds(trial):
        _wide_seeds(trial, instance, run)


def _noise_distribution(trial: Trial, instance: Instance, step: Any) -> None:
    case = instance.case
    ours = recover_successive_noise(instance, step, evaluate_checked(case).outputs, _DRAWS)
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


def _seeded(trial: Trial, case: Case, seed: int | None) -> Instance:
    instance = Instance(
        trial.target, case.replace(names={**case.names, "seed": seed}), seeded=False
    )
    if instance.object is None:
        instance.options["seed"] = seed
    return instance.build().load()


def _calls(trial: Trial, case: Case, seed: int | None) -> Iterator[Observed]:
    """The outputs and gradients of successive calls to a new instance with this seed."""
    run = modes.eager(_seeded(trial, case, seed))
    like = run(case.inputs, None).outputs
    ramps = [np.arange(1.0, o.size + 1).reshape(o.shape) for o in like]
    cotangents = ramps if case.spec.differentiable else None
    return (run(case.inputs, cotangents) for _ in range(_CALLS))


def _takes_a_seed(trial: Trial, case: Case) -> bool:
    return "seed" in case.options and bool(trial.target.arguments.get("seed", "seed"))


def _seeding(trial: Trial, case: Case) -> None:
    instance = _seeded(trial, case, None)
    same = Sameness(instance, modes.eager(instance))
    calls = functools.partial(_calls, trial, case)

    def draw_alike(seed: int | None, other: int | None) -> bool:
        return all(map(same, calls(seed), calls(other)))

    unseeded_alike = draw_alike(None, None)
    if case.spec.self_referential and unseeded_alike:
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


def _promises_wide_seeds(trial: Trial) -> bool:
    entry = trial.spec.doc.args.get("seed")
    return entry is not None and (trial.is_library or "64 bits" in entry.clause.text)


def _wide_seeds(trial: Trial, instance: Instance, run: Run) -> None:
    """Gives each seed's state to an instance that is compiled already."""
    case = instance.case

    def calls(seed: int) -> list[Observed]:
        if instance.object is None:
            instance.options["seed"].state.assign(keras.random.SeedGenerator(seed).state)
        else:
            states = _seeded(trial, case, seed).object.variables
            for variable, state in zip(instance.object.variables, states, strict=True):
                variable.assign(state)
        return [run(case.inputs, cotangents) for _ in range(_CALLS)]

    cotangents = None
    if case.spec.has_noise:  # As in its probes, so that the compilation serves.
        cotangents = [np.ones(output.shape) for output in evaluate_checked(case).outputs]
    narrow = calls(5)
    for seed in (5 + 2**32, 5 - 2**63):
        is_cut = all(map(same_run, narrow, calls(seed)))
        trial.require(not is_cut, f"The seeds 5 and {seed} draw the same noise.")


def _quiet_by_default(trial: Trial, case: Case) -> None:
    instance = Instance(trial.target, case).build().load()
    outputs, _ = instance.apply(instance.tensors(), training=None)
    with trial.circumstance("called without `training`"):
        found = [to_numpy(output) for output in outputs]
        compare_outputs(trial, case, FLOAT32, None, found, evaluate_checked(case))
