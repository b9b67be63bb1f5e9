"""The part of `saving` that tries each option off its default, and looks for it in a copy."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.guesses import defaults_of, guesses
from layers_conform.cases.precision import largest
from layers_conform.errors import Violation
from layers_conform.frameworks.keras.construction import construct, implemented
from layers_conform.frameworks.keras.traces import Traces, first_attributes, traces
from layers_conform.trial import Trial
from layers_specs import Array, Layer

_BASE_ARGUMENTS = ("name", "dtype", "trainable")  # `saving` holds these by themselves.
_POOL = 30
_CASES_FOR_GUESSES = 8
_ABSENT = "absent"

Options = Mapping[str, Any]


def custom_objects(trial: Trial, original: Any) -> Any:
    """Registering a class is its author's choice, so the judge does not demand it."""
    named = trial.target.implementation
    kind = named if isinstance(named, type) else type(original)
    return keras.saving.custom_object_scope({kind.__name__: kind})


def from_its_config(trial: Trial, original: Any) -> Any:
    """Returns an unbuilt copy, by way of JSON."""
    stored = json.loads(json.dumps(keras.saving.serialize_keras_object(original)))
    with custom_objects(trial, original):
        return keras.saving.deserialize_keras_object(stored | {"build_config": None})


def keeps_every_option(trial: Trial) -> set[str]:
    """Returns the options for which neither a rule nor a guess gave another value."""
    defaults = _defaults(trial)
    untried = set(defaults)
    pool = trial.search(_POOL).varied(_POOL, lambda _: True)
    for case in pool:
        trial.case, changed = case, untried & _changed(case.options, defaults)
        changed -= {
            n for n in changed if defaults[n] is None and _is_what_none_means(trial, case, n)
        }
        if case is pool[0] or changed:
            _Copying(trial, case, defaults).compare(case.options)
            untried -= changed
    plain_first = sorted(
        pool, key=lambda c: (c.mask is not None, len(_changed(c.options, defaults)))
    )
    for case in plain_first[:_CASES_FOR_GUESSES]:  # They refuse the fewest guesses.
        trial.case = case
        untried -= _Copying(trial, case, defaults).guess([n for n in defaults if n in untried])
    for case in [case for case in pool if _lists_of_layers(case)][:1]:
        trial.case = case
        with trial.circumstance("given one layer in several places"):
            _Copying(trial, case, defaults).tie(_lists_of_layers(case))
    trial.case = ""
    return untried


def _is_what_none_means(trial: Trial, case: Case, name: str) -> bool:
    """Whether the case spells out what the default stands for, such as `"channels_last"`."""

    def attributes(options: Options) -> Any:
        return first_attributes(lambda: construct(trial.target, options))

    given = attributes(case.options)
    try:
        return bool(given == attributes(case.options | {name: None}))
    except (TypeError, ValueError):  # Another option needs this one.
        return False


def _lists_of_layers(case: Case) -> list[str]:
    return [
        name
        for name, value in case.options.items()
        if sum(isinstance(each, Layer) for each in keras.tree.flatten(value)) > 1
    ]


def _defaults(trial: Trial) -> dict[str, Any]:
    """Each option's default, under the spec's name for it if there is one."""
    spec, renamed = trial.spec, trial.target.arguments
    spec_names = {own: name for name, own in renamed.items()}
    defaults = {
        spec_names.get(name, name): default
        for name, default in defaults_of(trial.target.implementation).items()
    }
    if not spec.is_stand_in:
        defaults = {name: option.default for name, option in spec.options.items()} | defaults
    return {
        name: default
        for name, default in defaults.items()
        if default is not inspect.Parameter.empty
        and renamed.get(name, name) not in (None, *_BASE_ARGUMENTS)
    }


def _changed(options: Options, defaults: Options) -> set[str]:
    """The options that differ from their default by more than spelling, as 1.0 does from 1."""

    def plain(value: Any) -> Any:
        return [x.lower() if isinstance(x, str) else x for x in keras.tree.flatten(value)]

    def same(value: Any, default: Any) -> bool:
        given, usual = plain(value), plain(default)
        if len(usual) == 1 and given:  # One size stands for that size on every axis.
            usual *= len(given)
        return len(given) == len(usual) and all(map(np.array_equal, given, usual))

    return {
        name for name in defaults if name in options and not same(options[name], defaults[name])
    }


class _Copying:
    """Compares objects with their copies, on the inputs of one case."""

    def __init__(self, trial: Trial, case: Case, defaults: Options) -> None:
        self._trial, self._case, self._defaults = trial, case, defaults
        self._traces = functools.partial(traces, trial.subject(case))

    def _made_with(self, options: Options) -> Traces:
        return self._traces(lambda: construct(self._trial.target, options))

    def _if_accepted(self, options: Options) -> Traces | None:
        try:
            return self._made_with(options)
        except Exception:  # The spec promises nothing of a guess, and nothing is being saved yet.
            return None

    def guess(self, names: list[str]) -> set[str]:
        """Tries guessed values, and returns the options that took one."""
        target, tried = self._trial.target, set()
        together, fallbacks = self._case.options, [self._case.options]
        for name in names:
            values = guesses(target.implementation, name, self._defaults[name])
            # An option may act only with an earlier one, or be refused beside it.
            bases = [together, *(base for base in fallbacks if base is not together)]
            for options in (base | {name: value} for base in bases for value in values):
                with self._trial.circumstance(f"with {name}={options[name]!r}"):
                    if self.compare_if_accepted(options):
                        tried.add(name)
                        together = together if options[name] is False else options
                        fallbacks += [options] if options[name] is True else []
                        break
        return tried

    def tie(self, names: list[str]) -> None:
        """Puts one layer, which has weights, in every place of these options."""
        options = self._case.options
        for name in names:
            layers = keras.tree.flatten(options[name])
            for layer in map(implemented, layers):
                tied = keras.tree.pack_sequence_as(options[name], [layer] * len(layers))
                if self.compare_if_accepted(options | {name: tied}) and layer.weights:
                    break

    def compare_if_accepted(self, options: Options) -> bool:
        if original := self._if_accepted(options):
            self.compare(options, original)
        return original is not None

    def compare(self, options: Options, original: Traces | None = None) -> None:
        original = original or self._made_with(options)
        copy = self._traces(lambda: from_its_config(self._trial, original.object))
        self._same_attributes(options, original, copy)
        self._same_behaviour(original, copy, functools.cache(lambda: self._made_with(options)))

    def _same_attributes(self, options: Options, original: Traces, copy: Traces) -> None:
        """A copy may spell a value in its own way, but may not hold another, or the default."""
        due, found = original.attributes, copy.attributes
        differences = [
            (path, found.get(path, _ABSENT), due.get(path, _ABSENT))
            for path in due | found
            if found.get(path, _ABSENT) != due.get(path, _ABSENT)
        ]
        names = {self._trial.target.arguments.get(name) or name for name in options}
        for path, lost, kept in differences:
            is_named = names & {part.lstrip("_") for part in path[-2:]}
            if is_named and _ABSENT not in (lost, kept):
                raise Violation(f"`{'.'.join(path)}` is {lost!r}, not {kept!r}.")
        for name in sorted(_changed(options, self._defaults)) if differences else ():
            if usual := self._if_accepted({**options, name: self._defaults[name]}):
                for path, lost, kept in differences:
                    self._trial.require(
                        usual.attributes.get(path, _ABSENT) != lost,
                        f"`{name}` is back at its default: `{'.'.join(path)}` is {lost!r}, not "
                        f"{kept!r}. Put it in `get_config`.",
                    )

    def _same_behaviour(self, original: Traces, copy: Traces, twin: Callable[[], Traces]) -> None:
        for what, due in original.behaviour.items():
            found = copy.behaviour.get(what)
            # What differs between two objects that were made alike is noise.
            if _agree(found, due) or _agree(twin().behaviour.get(what), due):
                self._trial.require(_agree(found, due), f"{what} is {_shown(found, due)}.")


def _agree(found: Array | None, due: Array) -> bool:
    if found is None or found.shape != due.shape:
        return False
    if due.dtype.kind in "OSU":
        return np.array_equal(found, due)
    found, due = found.astype(float), due.astype(float)
    return np.allclose(found, due, 0, 1e-5 * largest(due[np.isfinite(due)]), equal_nan=True)


def _shown(found: Array | None, due: Array) -> str:
    with np.printoptions(threshold=8, edgeitems=2, precision=5):
        return " ".join(f"{found}, not {due}".split())
