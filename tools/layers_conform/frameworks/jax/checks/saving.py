"""Checks that a module's arrays are all that a new one needs to be the same."""

from layers_conform.cases.case import Case
from layers_conform.comparing.copies import require_same_behaviour
from layers_conform.frameworks.jax.programs import joined, split
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    if not trial.is_keras:
        with trial.circumstance("with its arrays in a module made with another seed"):
            trial.for_cases(2, lambda case: _stored(trial, case))


quick_part = check


def _stored(trial: Trial, case: Case) -> None:
    """As Orbax and `eqx.tree_serialise_leaves` restore one."""
    original, other = trial.loaded(case), trial.subject(case)
    other.remake(other.seed + 1)
    stored, (fresh, rest) = split(original.tree())[0], split(other.tree())
    shapes = [[array.shape for array in side] for side in (stored, fresh)]
    trial.require(shapes[0] == shapes[1], f"It holds arrays of {shapes[1]}, not {shapes[0]}.")
    other.seed = original.seed
    other.commit(joined(stored, rest))
    require_same_behaviour(trial, original, other.build())
