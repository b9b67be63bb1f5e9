"""Checks that a configured, trained object is the same after each of Keras's ways of storing it."""

import inspect
import pickle
import sys
from copy import deepcopy
from typing import Any

import keras

from layers_conform.cases.case import Case
from layers_conform.comparing.copies import require_same_behaviour
from layers_conform.frameworks.keras.construction import construct, takes_dtype
from layers_conform.frameworks.keras.models import as_a_model, scratch_folder, unmasked
from layers_conform.frameworks.keras.options import (
    custom_objects,
    from_its_config,
    keeps_every_option,
)
from layers_conform.trial import Trial


def quick_part(trial: Trial) -> None:
    keeps_every_option(trial)


def check(trial: Trial) -> None:
    if _takes_a_name(trial):
        trial.for_cases(1, lambda case: _keeps_base_arguments(trial, case))
    with trial.circumstance("after `from_config`"):
        keeps_every_option(trial)
        trial.for_cases(4, lambda case: _config(trial, case))
    with trial.circumstance("after pickling"):
        before = trial.cases
        trial.for_cases(1, lambda case: _pickled(trial, case), where=lambda case: case.weights)
        if trial.cases == before:
            trial.for_cases(1, lambda case: _pickled(trial, case))
    if trial.spec.kind == "layer":
        trial.for_cases(2, lambda case: _keras_files(trial, case), rules=unmasked(trial))


def _takes_a_name(trial: Trial) -> bool:
    kind = trial.target.implementation
    parameters = inspect.signature(kind).parameters.values() if inspect.isclass(kind) else ()
    return any(p.name == "name" or p.kind is p.VAR_KEYWORD for p in parameters)


def _keeps_base_arguments(trial: Trial, case: Case) -> None:
    """Stored models and logs refer to an object by its name, and a frozen layer stays frozen."""
    given: dict[str, Any] = {"name": "given"}
    original = construct(trial.target, case.options | given)
    trial.require(original.name == "given", f"With `name='given'`, its name is {original.name!r}.")
    if isinstance(original, keras.Layer):
        given |= {"trainable": False}
        if takes_dtype(trial.target):
            # Elsewhere, a layer may rightly refuse float64 outside 64-bit mode.
            given["dtype"] = "float64" if keras.backend.backend() == "tensorflow" else "bfloat16"
            original = construct(trial.target, case.options | {"name": "given"}, given["dtype"])
        original.trainable = False
    copy = from_its_config(trial, original)
    for name, due in given.items():
        found = getattr(copy, name)
        trial.require(
            found == due,
            f"After `from_config`, `{name}` is {found!r}, not {due!r}. "
            "Include `super().get_config()`, and pass `**kwargs` on.",
        )


def _config(trial: Trial, case: Case) -> None:
    original, copy = trial.subject(case), trial.subject(case)
    copy.object = from_its_config(trial, original.object)
    require_same_behaviour(trial, original.build().load(), copy.build().load())


def _as_if_trained(subject: Any) -> None:
    subject.load()
    if hasattr(subject.object, "finalize_state"):  # Keras's adapted layers cache their weights.
        subject.object.finalize_state()


def _pickled(trial: Trial, case: Case) -> None:
    original, copy = trial.subject(case), trial.subject(case)
    # Outside a model, Keras builds no sublayers for a layer that has no `build` of its own.
    has_build = getattr(type(original.object), "build", keras.Layer.build) is not keras.Layer.build
    if has_build:
        _as_if_trained(original.build())
    with custom_objects(trial, original.object):
        if _can_be_imported(trial.target.implementation):
            copy.object = pickle.loads(pickle.dumps(original.object))
        else:
            copy.object = deepcopy(original.object)
    if has_build:
        copy.adopt(copy.object)
        require_same_behaviour(trial, original, copy)
    else:
        require_same_behaviour(trial, original.build().load(), copy.build().load())


def _can_be_imported(kind: Any) -> bool:
    """Pickle finds a class by its name, which one that is made in a function does not have."""
    module = sys.modules.get(getattr(kind, "__module__", ""))
    return getattr(module, getattr(kind, "__qualname__", ""), None) is kind


def _keras_files(trial: Trial, case: Case) -> None:
    original, model = as_a_model(trial, case)
    _as_if_trained(original)
    with scratch_folder() as folder, custom_objects(trial, original.object):
        with trial.circumstance("from a .keras file"):
            model.save(folder / "model.keras")
            loaded = keras.saving.load_model(folder / "model.keras")
            copy = trial.subject(case)
            copy.adopt(loaded.layers[-1])
            require_same_behaviour(trial, original, copy)
        with trial.circumstance("from a .weights.h5 file"):
            original.restore_state()
            model.save_weights(folder / "model.weights.h5")
            copy, fresh = as_a_model(trial, case)
            fresh.load_weights(folder / "model.weights.h5")
            copy.remember_state()
            require_same_behaviour(trial, original, copy)
