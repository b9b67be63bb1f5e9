"""Makes up a spec for a target that has none, from what its reference does on a sample."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import cases
from layers_conform.cases.given import given_case
from layers_conform.cases.precision import ALL_FLOAT64, FLOAT32, MIXED_BFLOAT16
from layers_conform.cases.search import Search
from layers_conform.errors import Unsuitable, UsageError
from layers_conform.reading.patterns import Pattern, TensorPattern
from layers_conform.reading.spec import Spec
from layers_conform.seam.framework import Framework
from layers_conform.seam.subject import parameters_of
from layers_conform.targets import Adapter
from layers_conform.trial import frames_of_the_target, own_words
from layers_conform.unspecified import definitions, probing
from layers_conform.unspecified.flags import (
    Description,
    axis_names,
    name_of,
    read_arguments,
    read_inputs,
)
from layers_conform.unspecified.oracle import Given, NumpyOracle, Oracle
from layers_specs import Array, choice, spec

_USUAL_INPUTS = (
    "Float[batch time 4]",
    "Float[batch height width 4]",
    "Float[batch depth height width 4]",
    "Float[batch 4]",
)
_USUAL_SIZES = choice(5, 6, 8)  # Enough for a small kernel without padding.
_SAMPLE_SIZE = 5


class StandIn:
    """A spec in the making, for one description of the inputs.

    Attributes:
        target: The target's adapter, with the names that the spec gives its arguments.
        reference: The same for the reference.
        outline: A spec with the arguments and no reference, which suffices to call the target.
        sample: The options and tensors of one call.
    """

    def __init__(self, framework: Framework, described: Description, inputs: str) -> None:
        self._framework, self._described = framework, described
        implementation = framework.subject.takes_options(described.target.implementation)
        self._inputs = read_inputs(
            inputs, () if described.is_layer else [*parameters_of(implementation)]
        )
        self._axes = axis_names(self._inputs)
        rules = read_arguments(described.arguments or "", self._axes)
        # An argument may have the name of an axis, as in `depth=depth`.
        taken = {*self._axes, *(each.name for each in self._inputs), "mask", "training", "shape"}
        renamed = {f"{name}_": name for name in rules if name in taken}
        self._options = {f"{n}_" if n in taken else n: rule for n, rule in rules.items()}
        renamed |= {e.name: e.given_name for e in self._inputs if e.name != e.given_name}
        self.target, self.reference = (
            each.changed(arguments={**each.arguments, **renamed})
            for each in (described.target, described.reference or described.target)
        )
        self._cases = self._options | {e.name: r for e in self._inputs if (r := e.rule())}
        self._takes_mask = False
        self.outline = self._spec(None, [])
        self.sample = self._sample(_SAMPLE_SIZE)

    def _sample(self, size: int) -> Given:
        variadic = {n: (size,) for n, d in self.outline.dimensions.items() if d.variadic}
        rules = {"mask": None} | dict.fromkeys(self.outline.dimensions, size) | variadic
        strategy = cases(self.outline, rules, seed=0, weights=False)
        case = Search(strategy, seed=0, size=1).varied(1, lambda _: True)[0]
        return case.options | case.arguments()

    def oracle(self, policy: Any, *, of_target: bool = False) -> Oracle:
        kind = NumpyOracle if self._described.is_numpy and not of_target else Oracle
        return kind(
            self._framework, self.target if of_target else self.reference, self.outline, policy
        )

    def finish(self) -> Spec:
        """Probes the reference for all that can be said of it."""
        described, sample, is_keras = self._described, self.sample, self._framework.subject.is_keras
        plain, exact = self.oracle(FLOAT32), self.oracle(ALL_FLOAT64)
        outputs = plain.observe(sample).outputs
        is_random = self._is_random(plain)
        is_exact = probing.resolves_float64(
            exact, sample, seed=is_random and not described.is_layer
        )
        oracle = exact if is_exact else plain
        declared: dict[str, Any] = {}
        if described.is_layer and is_keras:
            layer = plain.subject(sample).object
            takes_one = layer.supports_masking or "mask" in parameters_of(layer.call)
            self._takes_mask = takes_one and len(self._inputs) == 1
        elif described.is_layer:
            oracle.state = probing.changed_in_training(plain, sample)
        if is_random and described.is_layer:
            self._cases["training"] = False
            if "seed" in parameters_of(self.target.implementation) and is_keras:
                self._options.setdefault("seed", None)
        elif is_random and not is_keras:
            declared["random"] = True
        if described.is_layer or not described.reference or not self._runs(plain, sizes=(1, 2)):
            self._cases |= dict.fromkeys(self._axes[1:], _USUAL_SIZES)
        has_gradients = (
            bool(described.reference)
            and not is_random
            and probing.differentiates(oracle, sample, outputs)
        )
        if not is_exact:
            reason = "finite differences need a reference that computes in float64."
            declared["exceptions"] = {"second_order": reason}
        if described.forward_only:
            declared["gradient"] = "none"
        oracle.is_to_blame = described.reference is None
        if self._takes_mask:
            self.outline = self._spec(None, [])
            oracle.take_masks(self.outline)
        narrow = None
        if described.reference and is_exact and not is_random:
            plain.state, plain.is_to_blame = oracle.state, False
            plain.take_masks(self.outline)
            narrow = self._spec(plain, outputs)
        return dataclasses.replace(
            self._spec(oracle, outputs, has_gradients=has_gradients, **declared),
            in_float32=narrow,
            may_widen=self._may_widen(outputs),
            reference_roundoff=float(np.finfo(np.float64 if is_exact else np.float32).eps),
        )

    def _runs(self, oracle: Oracle, sizes: Sequence[int]) -> bool:
        try:
            for size in sizes:
                oracle.observe(self._sample(size))
        except Exception:
            return False
        return True

    def _is_random(self, oracle: Oracle) -> bool:
        """Whether two calls from the same weights differ, for a layer in training."""
        is_layer = self._described.is_layer
        subject = oracle.subject(self.sample)
        constants = [(w, w.numpy()) for w in subject.weights()] if is_layer else []

        def draw() -> Array:
            for weight, value in constants:
                weight.assign(value)
            return probing.flat(oracle.observe(self.sample, training=is_layer).outputs)

        return not np.array_equal(draw(), draw(), equal_nan=True)

    def _may_widen(self, outputs: list[Array]) -> bool:
        """A reduction may keep its wider sum, and a kernel may do as its plain version does."""
        if not self._described.reference:
            return not self._framework.subject.is_keras
        floats = [value for value in self.sample.values() if isinstance(value, np.ndarray)]
        if min(output.size for output in outputs) < min(x.size for x in floats[:1] or outputs):
            return True
        with contextlib.suppress(Exception):  # A plain version need not run in 16 bits.
            narrow = self.oracle(MIXED_BFLOAT16).observe(self.sample).outputs
            return any(output.dtype.name in ("float32", "float64") for output in narrow)
        return True

    def _spec(
        self,
        oracle: Oracle | None,
        outputs: list[Array],
        has_gradients: bool = False,
        **declared: Any,
    ) -> Spec:
        described, names = self._described, [each.name for each in self._inputs]
        options = [*self._options]
        if described.is_layer:
            definition = definitions.layer(oracle, names, options, self._sample_like, has_gradients)
        else:
            definition = definitions.function(oracle, names, options)
            if has_gradients and oracle:
                declared.setdefault(
                    "gradient", definitions.function_gradient(oracle, names, options)
                )
        bounded = [each.name for each in self._inputs if each.bound.startswith(">")]
        definition = spec(cases=dict(self._cases), bounded=bounded, **declared)(definition)
        doc = definitions.docstring(described, self._inputs, outputs, self._takes_mask)
        return Spec(
            name_of(described.target),
            definition,
            definition.__declaration__,
            doc,
            is_stand_in=True,
            plain_version=self.reference if described.reference else None,
        )

    def _sample_like(self, input_shape: Any) -> Given:
        """Zeros for a layer to build on. What its first input does not fix keeps its size."""
        first, *others = self._inputs
        shapes = input_shape if first.pattern.is_list else [input_shape]
        sizes: dict[str, Any] = {}
        dimensions = self.outline.dimensions
        for element, shape in zip(first.pattern.elements, shapes, strict=False):
            if all(d.is_name or not d.names for d in element.dimensions):
                element.matches(tuple(shape), sizes)
        sizes = {
            n: (_SAMPLE_SIZE,) if d.variadic else _SAMPLE_SIZE for n, d in dimensions.items()
        } | sizes
        zeros = {each.name: _zeros(each.pattern, sizes) for each in others}
        arrays = [np.zeros(shape, int) for shape in shapes]
        return {first.name: arrays if first.pattern.is_list else arrays[0], **zeros}


def stand_in(
    framework: Framework, described: Description, vet: Callable[[Framework, Adapter, Case], None]
) -> tuple[Spec, Adapter]:
    """Returns a spec for the first inputs that the reference takes, and the target's adapter.

    `vet` may refuse the target or its reference, given a case to try it on.
    """
    failures = []
    for inputs in [described.inputs] if described.inputs else _USUAL_INPUTS:
        candidate = StandIn(framework, described, inputs)
        case = given_case(candidate.outline, candidate.sample, candidate.sample)
        vet(framework, candidate.target, case)
        if described.reference and not described.is_numpy:
            vet(framework, candidate.reference, case)
        try:
            candidate.oracle(FLOAT32).observe(candidate.sample)
        except UsageError:
            raise
        except Exception as error:
            cause = error.__cause__ if isinstance(error, Unsuitable) and error.__cause__ else error
            failures.append(f"{type(cause).__name__}: {own_words(cause)[:400]}")
        else:
            _require_the_same_call(candidate, described, inputs)
            return candidate.finish(), candidate.target
    raise UsageError(
        f"{name_of(described.reference or described.target)} does not run on "
        f"{described.inputs or _USUAL_INPUTS[0]}: {failures[0]}\nDescribe its inputs and its "
        "arguments, as in --inputs='x: Float[batch 2*half], gain: Float[2*half]' "
        f"--arguments='epsilon=1e-5'. Each axis was tried at a size of {_SAMPLE_SIZE}, "
        f"with --framework={framework.name}."
    )


def _require_the_same_call(candidate: StandIn, described: Description, inputs: str) -> None:
    """Refuses a target that cannot be given its reference's arguments. Other faults are checked."""
    try:
        candidate.oracle(FLOAT32, of_target=True).observe(candidate.sample)
    except (Exception, SystemExit) as error:
        cause = error.__cause__ if isinstance(error, Unsuitable) and error.__cause__ else error
        is_at_the_call = isinstance(cause, TypeError) and not frames_of_the_target(cause)
        if is_at_the_call and re.search(r"(positional|keyword)(-only)? argument", str(cause)):
            raise UsageError(
                f"{name_of(described.target)} does not take what its reference takes, {inputs}: "
                f"{own_words(cause)[:400]}\nWrap it in a function or an `Adapter` that does."
            ) from None


def _zeros(pattern: Pattern, sizes: Mapping[str, Any]) -> Any:
    def zeros(element: TensorPattern) -> Array:
        axes = (d.evaluate(sizes) if d.expression else [_SAMPLE_SIZE] for d in element.dimensions)
        return np.zeros([size for each in axes for size in each], int)

    arrays = [*map(zeros, pattern.expand(sizes))]
    return arrays if pattern.is_list else arrays[0]
