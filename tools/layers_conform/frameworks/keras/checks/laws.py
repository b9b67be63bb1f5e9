"""Checks of higher-order specs: probe blocks, wrapped, against the same blocks, plain."""

from layers_conform.cases.precision import largest
from layers_conform.frameworks.keras.laws.standing_in import stands_in
from layers_conform.frameworks.keras.laws.training import COMPARISONS, SHAPE, STEPS, Training
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    """The basic laws hold in every mode. Each other law is a situation in which they hold too."""
    training = trial.framework.probe_training or Training
    apart = {"stands_in": stands_in, "keeps_no_activations": training.keeps_no_activations}
    clauses = {law: trial.spec.doc.quoted(words) for words, law in trial.spec.laws()}
    situations = [law for law in clauses if law not in (*COMPARISONS, "recomputes", *apart)]
    for situation, words in training.runs(trial, situations if trial.thorough else []):
        trial.case = f"{STEPS} training steps on {list(SHAPE)}, with dropout and batch norm"
        trial.clause = clauses.get(situation, trial.spec.doc.formula)
        trial.cases += 1
        with trial.circumstance(f"{words}, with {situation}" if situation else words):
            expected, actual = (
                training(trial, situation, wrapped).run(words) for wrapped in (False, True)
            )
            relative = 1e-2 if situation == "mixed_precision" else 1e-4
            for law in (law for law in COMPARISONS if law in clauses):
                trial.clause = clauses[situation or law]
                found, due = actual.arrays[law], expected.arrays[law]
                trial.require([*found] == [*due], f"It gives {[*found]}, not {[*due]}.")
                for what, wanted in due.items():
                    trial.close(what, found[what], wanted, relative * max(largest(wanted), 1.0))
            if situation == "sparse_gradients":
                trial.require(actual.sparse == expected.sparse, "A sparse gradient became dense.")
            if "recomputes" in clauses and actual.reruns is not None:
                trial.clause = clauses["recomputes"]
                trial.require(actual.reruns, "No block runs a second time.")
    for law, holds in apart.items():
        # A pure function is traced once, so only its memory shows that it is recomputed.
        is_due = trial.thorough or (trial.framework.is_pure and law == "keeps_no_activations")
        if is_due and law in clauses:
            trial.clause = clauses[law]
            holds(trial)
