"""Checks of noise: its distribution, its freshness and its seeding."""

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.distributions import widest_gap
from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import evaluate, evaluate_checked, noise_method, some_noise
from layers_conform.checks.agreement import compare_outputs, compare_samples
from layers_conform.checks.unspecified_noise import unspecified_noise
from layers_conform.errors import Unsuitable
from layers_conform.running import modes
from layers_conform.running.instance import Instance, Mode, to_numpy
from layers_conform.running.noise import recover_noise
from layers_conform.trial import Trial
from layers_specs import Array

_DRAWS = 600
_REFERENCE_DRAWS = 3000
# The chance that two runs of this many calls agree by luck is negligible, even for a coin.
_CALLS = 32


def randomness(trial: Trial) -> None:
    spec = trial.spec
    training = {"training": True} if spec.kind == "layer" else {}
    if spec.has_noise or spec.declared.random:
        compare = _noise_distribution if spec.has_noise else _output_distribution
        for (words, mode), count in zip(modes.COMPILED.items(), (4, 1), strict=True):
            with trial.circumstance(words):
                trial.for_cases(
                    count,
                    lambda case, mode=mode: compare(trial, case, mode),  # type: ignore[misc]
                    rules=training,
                    where=is_noisy,
                )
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


def _output_distribution(trial: Trial, case: Case, mode: Mode) -> None:
    instance = Instance(trial.target, case)
    compare_samples(trial, instance, mode(instance), _DRAWS)


def _noise_distribution(trial: Trial, case: Case, mode: Mode) -> None:
    instance = Instance(trial.target, case).build().load()
    run, outputs = mode(instance), evaluate_checked(case).outputs
    ours = []
    for _ in range(_DRAWS):
        ours.append(recover_noise(instance, run, outputs) or {})
        instance.remember_state()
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


def _calls(trial: Trial, case: Case, seed: int | None) -> list[bytes]:
    """The outputs and gradients of successive calls to a new instance with this seed."""
    instance = Instance(
        trial.target, case.replace(names={**case.names, "seed": seed}), seeded=False
    )
    if instance.object is None:
        instance.options["seed"] = seed
    run = modes.eager(instance.build().load())
    like = run(case.inputs, None).outputs
    ramps = [np.arange(1.0, o.size + 1).reshape(o.shape) for o in like]
    cotangents = ramps if case.spec.differentiable else None
    seen = [run(case.inputs, cotangents) for _ in range(_CALLS)]
    return [_bytes([*each.outputs, *each.gradients.values()]) for each in seen]


def _bytes(arrays: list[Array]) -> bytes:
    return b"".join(array.tobytes() for array in arrays)


def _seeding(trial: Trial, case: Case) -> None:
    unseeded = _calls(trial, case, None)
    if case.spec.self_referential and unseeded == _calls(trial, case, None):
        raise Unsuitable
    trial.require(len(set(unseeded)) > 1, "Without a seed, every call draws the same noise.")
    trial.require(unseeded != _calls(trial, case, None), "Two unseeded instances draw alike.")
    if "seed" in case.options and trial.target.arguments.get("seed", "seed"):
        # 0 is the seed that `seed or default` loses.
        first, again, other = (_calls(trial, case, seed) for seed in (0, 0, 2**30))
        trial.require(first == again, "Two instances with `seed=0` draw different noise.")
        trial.require(first != other, "Two seeds draw the same noise.")
        if case.spec.kind == "layer":
            trial.require(len(set(first)) > 1, "With a seed, every call draws the same noise.")


def _quiet_by_default(trial: Trial, case: Case) -> None:
    instance = Instance(trial.target, case).build().load()
    outputs, _ = instance.apply(instance.tensors(), training=None)
    with trial.circumstance("called without `training`"):
        found = [to_numpy(output) for output in outputs]
        compare_outputs(trial, case, FLOAT32, None, found, evaluate_checked(case))
