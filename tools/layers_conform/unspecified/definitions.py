"""The definition and the docstring of a spec that is made up, around its oracle."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from layers_conform.errors import Clause
from layers_conform.reading.docstrings import Docstring, Entry
from layers_conform.reading.patterns import Pattern, TensorPattern, leading_pattern
from layers_conform.unspecified.flags import (
    Description,
    Input,
    asking_for,
    name_of,
)
from layers_conform.unspecified.oracle import Given, Oracle
from layers_specs import Array, Layer, Result, Weight


def layer(
    oracle: Any,
    names: list[str],
    options: list[str],
    sample_like: Callable[[Any], Given],
    has_gradients: bool,
) -> Any:
    def weights(self: Layer, input_shape: Any) -> list[Weight]:
        return list(oracle.weights(vars(self) | sample_like(input_shape)))

    def call(self: Layer, weights: Any, training: bool, **given: Any) -> Result:
        result: Result = oracle(vars(self) | given, weights, training)
        return result

    def gradient(self: Layer, cotangent: Any, weights: Any, training: bool, **given: Any) -> Any:
        return oracle.gradients(vars(self) | given, cotangent, weights, training)

    asked = ["self", *names, "weights", "mask", "training"]
    members: dict[str, Any] = {"weights": weights, "call": asking_for(call, asked)}
    if has_gradients:
        members["gradient"] = asking_for(gradient, [*asked, "cotangent"])
    fields = {"__annotations__": dict.fromkeys(options, Any), **dict.fromkeys(options)}
    return type("StandIn", (Layer,), fields | members)


def function(oracle: Any, names: list[str], options: list[str]) -> Any:
    return asking_for(lambda **given: oracle(given).outputs, [*names, *options])


def function_gradient(oracle: Oracle, names: list[str], options: list[str]) -> Any:
    def gradient(cotangent: Any, **given: Any) -> Any:
        return oracle.gradients(given, cotangent, None, False)

    return asking_for(gradient, [*names, *options, "cotangent"])


def docstring(
    described: Description, inputs: list[Input], outputs: list[Array], takes_mask: bool
) -> Docstring:
    reference = described.reference
    promise = "With no spec: it behaves as it does in eager mode and float64."
    if reference:
        promise = f"It gives what {name_of(reference)} gives in float64."
    source = (reference or described.target).implementation
    try:
        where = Clause(promise, inspect.getfile(source), inspect.getsourcelines(source)[1])
    except (OSError, TypeError):
        where = Clause(promise, "<unknown>", 1)
    entries = {each.name: Entry(each.name, where, each.pattern) for each in inputs}
    positions = inputs[0].pattern.elements[0].dimensions[:-1]
    if takes_mask and len(positions) > 1:
        padding = dataclasses.replace(where, text="It takes a mask, so padding changes nothing.")
        entries["mask"] = Entry("mask", padding, Pattern((TensorPattern("Bool", positions),)))
    names = {"f": "Float", "b": "Bool"}
    kinds = [f"{names.get(o.dtype.kind, 'Num')}[{'...' if o.ndim else ''}]" for o in outputs]
    returns = f"`[{', '.join(kinds)}]`" if len(kinds) > 1 else f"`{''.join(kinds)}`"
    return Docstring(
        whole=where,
        formula=where,
        args={} if described.is_layer else entries,
        call_arguments=entries if described.is_layer else {},
        returns=Entry("", where, leading_pattern(returns)) if outputs else None,
        raises=[],
        examples=[],
    )
