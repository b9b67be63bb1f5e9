"""Checks the docstring's examples, on the reference and on the target."""

from collections.abc import Mapping
from typing import Any

from layers_conform.comparing.namespace import Namespace
from layers_conform.comparing.refusals import require_raises
from layers_conform.reading.examples import Example, shows
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    for implemented, words in ((False, "on the reference"), (True, "on the implementation")):
        namespace = Namespace(trial, implemented)
        trial.framework.subject.seed_globally(trial.seed)
        for example in trial.spec.doc.examples:
            trial.clause = example.clause
            trial.cases += implemented
            with trial.circumstance(words):
                _run_example(trial, namespace, example)


def _run_example(trial: Trial, namespace: Namespace, example: Example) -> None:
    if example.exception:
        require_raises(trial, example.exception, lambda: namespace.run(example.source))
        return
    value = _plain(trial, namespace.run(example.source))
    if example.shown:
        trial.require(shows(example.expected, value), f"It gives {value}, not {example.shown}.")
    else:
        trial.require(value is None, f"It gives {value}, but the example shows nothing.")


def _plain(trial: Trial, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(trial, each) for key, each in value.items()}
    if isinstance(value, list | tuple) or hasattr(value, "as_list"):  # The latter is a shape.
        return [_plain(trial, each) for each in value]
    if hasattr(value, "__array__") or trial.framework.is_tensor(value):
        array = trial.framework.array(value)
        return (array.astype(float) if array.dtype.name == "bfloat16" else array).tolist()
    return value
