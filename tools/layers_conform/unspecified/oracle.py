"""Runs a target, or its plain version, as the reference of a spec that is made up."""

import collections
import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from layers_conform.cases.case import Case, Values, weight_key
from layers_conform.cases.given import given_case
from layers_conform.cases.precision import Policy
from layers_conform.comparing.refusals import is_deliberate
from layers_conform.errors import Unsuitable, UsageError
from layers_conform.reading.spec import Spec
from layers_conform.seam.framework import Framework
from layers_conform.seam.subject import Observed, Variable
from layers_conform.targets import Adapter
from layers_conform.trial import own_words
from layers_specs import Array, Result, Weight, Weights

_MOST_KEPT = 24

# A call's options, tensors and mask, by name.
Given = dict[str, Any]


class Oracle:
    """Takes and gives NumPy arrays.

    Attributes:
        state: Which of a module's untrained arrays are state. The others are constants.
        is_to_blame: Whether it is the target itself, so that an accident in it is a failure.
    """

    def __init__(
        self, framework: Framework, target: Adapter, outline: Spec, policy: Policy
    ) -> None:
        self._framework, self._target, self._outline = framework, target, outline
        self._policy = policy
        self._subjects: collections.OrderedDict[str, Any] = collections.OrderedDict()
        self.state: set[str] = set()
        self.is_to_blame = True
        self._latest: tuple[Any, Values] = None, {}

    def take_masks(self, outline: Spec) -> None:
        """Changes to an outline that has a Keras mask."""
        self._outline = outline

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        kept = random.getstate()  # Keras draws seeds from it, and Hypothesis watches it.
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            is_a_limit = not self._framework.subject.is_keras and is_deliberate(error)
            if self.is_to_blame and not is_a_limit:
                raise
            raise Unsuitable(f"The reference refuses a case: {own_words(error)[:200]}") from error
        finally:
            random.setstate(kept)

    def _case(self, given: Mapping[str, Any], **rest: Any) -> Case:
        options = {name: given[name] for name in self._outline.options}
        return given_case(self._outline, options, given, **rest)

    def subject(self, given: Mapping[str, Any]) -> Any:
        case = self._case(given)
        shapes = [value.shape for value in case.pick("float", "discrete").values()]
        key = repr((case.options, shapes))
        if key not in self._subjects:
            subject = self._framework.subject(self._framework, self._target, case, self._policy)
            if subject.object is not None:
                with subject.scope():
                    subject.create_weights()
            self._subjects[key] = subject
            if len(self._subjects) > _MOST_KEPT:
                self._subjects.popitem(last=False)
        self._subjects.move_to_end(key)
        return self._subjects[key]

    def held(self, given: Mapping[str, Any]) -> dict[str, Variable]:
        """A layer's weights and state, by the names that the spec gives them."""
        subject = self.subject(given)
        if subject.is_keras:
            return {f"{i}/{weight.name}": weight for i, weight in enumerate(subject.weights())}
        return {w.name: w for w in subject.weights() if w.trainable or w.name in self.state}

    def weights(self, given: Mapping[str, Any]) -> list[Weight]:
        with self._running():
            return [
                # State is often a variance, so it is drawn positive.
                Weight(
                    name,
                    tuple(weight.shape),
                    0.0,
                    trainable=weight.trainable,
                    positive=not weight.trainable,
                    per_replica=getattr(weight, "aggregation", "") == "none",
                )
                for name, weight in self.held(given).items()
            ]

    def observe(
        self,
        given: Mapping[str, Any],
        weights: Weights | None = None,
        training: bool = False,
        cotangents: list[Array] | None = None,
    ) -> Observed:
        """Without `weights`, a layer keeps those that it has."""
        with self._running():
            subject = self.subject(given)
            subject.case = case = self._case(given, training=training)
            if weights:
                if not subject.variables:
                    subject.variables = {weight_key(n): v for n, v in self.held(given).items()}
                subject.case = self._case(given, weights=weights, training=training)
                self._assign(subject, weights)
            if "seed" in given and self._outline.kind == "function" and not subject.is_keras:
                subject.seed = given["seed"] % 2**31
                subject.reseed()
            observed: Observed = subject.run(case.inputs, cotangents)
            self._latest = subject, observed.state
            return observed

    def _assign(self, subject: Any, weights: Weights) -> None:
        """Finite differences change one weight at a time, so most are in place already."""
        held = self._latest[1] if self._latest[0] is subject else {}
        self._latest = None, {}  # In case the run fails half way.
        with subject.scope():
            for name, value in weights.items():
                variable = subject.variables[key := weight_key(name)]
                if key not in held or not np.array_equal(held[key], value):
                    variable.assign(value.astype(variable.dtype))

    def __call__(
        self, given: Mapping[str, Any], weights: Weights | None = None, training: bool = False
    ) -> Result:
        seen = self.observe(given, weights, training)
        outputs = seen.outputs if len(seen.outputs) > 1 else seen.outputs[0]
        state = {n: seen.state[weight_key(n)] for n in weights or ()}
        return Result(outputs, state=state, mask=seen.masks[0])

    def gradients(
        self, given: Mapping[str, Any], cotangent: Any, weights: Weights | None, training: bool
    ) -> dict[str, Any]:
        """Its framework's own gradients, by the names of the arguments and the weights."""
        cotangents = cotangent if isinstance(cotangent, list) else [cotangent]
        found: Values = self.observe(given, weights, training, cotangents).gradients
        by_name = {n: found[weight_key(n)] for n in weights or () if weight_key(n) in found}
        case = self._case(given)
        nested = case.arguments({key: found.get(key) for key in case.inputs})
        return by_name | {name: value for name, value in nested.items() if value is not None}


class NumpyOracle(Oracle):
    """A plain version that is a NumPy function."""

    def observe(
        self,
        given: Mapping[str, Any],
        weights: Weights | None = None,
        training: bool = False,
        cotangents: list[Array] | None = None,
    ) -> Observed:
        with self._running():
            args, kwargs = self.subject(given).call_arguments(self._case(given).arguments())
            outputs = self._target.implementation(*args, **kwargs)
        flat = [*map(np.asarray, outputs if isinstance(outputs, list | tuple) else [outputs])]
        return Observed(flat, [None] * len(flat), {}, {})
