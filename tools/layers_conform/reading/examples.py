"""Docstring examples, whose expected values hold to the digits that they show."""

import ast
import dataclasses
import decimal
import doctest
import math
from typing import Any

from layers_conform.errors import Clause, SpecError


@dataclasses.dataclass(frozen=True)
class Shown:
    """A number as an example shows it, and how far rounding may have moved it."""

    value: float
    rounding: float


@dataclasses.dataclass(frozen=True)
class Example:
    """One `>>>` statement. `shown` is its expected output as text; `expected` is that, parsed."""

    clause: Clause
    source: str
    shown: str
    expected: Any
    exception: str | None


def parse_examples(docstring: Clause) -> list[Example]:
    """Returns the examples anywhere in `docstring`."""
    try:
        found = doctest.DocTestParser().get_examples(docstring.text, "the docstring")
    except ValueError as error:
        raise SpecError(docstring, f"{error}. Start a statement with '>>> '.") from None
    return [_example(example, docstring) for example in found]


def _example(example: doctest.Example, docstring: Clause) -> Example:
    source, shown = example.source.strip(), example.want.strip()
    clause = Clause(f">>> {source}", docstring.file, docstring.line + example.lineno)
    try:
        ast.parse(source)
    except SyntaxError as error:
        raise SpecError(clause, f"This example is not Python: {error.msg}.") from None
    if example.exc_msg:
        name = example.exc_msg.partition(":")[0].strip().rpartition(".")[2]
        return Example(clause, source, shown, None, name)
    try:
        expected = _literal(ast.parse(shown, mode="eval").body, shown) if shown else None
    except (SyntaxError, ValueError):
        raise SpecError(
            clause, f"Write the output {shown!r} as a Python literal, such as [[-1.000, 1.000]]."
        ) from None
    return Example(clause, source, shown, expected, None)


def _literal(node: ast.expr, text: str) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(element, text) for element in node.elts]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {ast.literal_eval(key): _literal(value, text) for key, value in pairs if key}
    written = ast.get_source_segment(text, node) or ""
    if written in ("nan", "inf", "-inf"):
        return Shown(float(written), 0.0)
    value = ast.literal_eval(node)
    if type(value) is float:
        return Shown(value, 0.5 * 10.0 ** int(decimal.Decimal(written).as_tuple().exponent))
    return Shown(value, 0.0) if type(value) is int else value


def shows(expected: Any, actual: Any) -> bool:
    """Whether `actual`, made of plain Python values, is what an example shows."""
    if isinstance(expected, list):
        same_length = isinstance(actual, list) and len(actual) == len(expected)
        return same_length and all(map(shows, expected, actual))
    if isinstance(expected, dict):
        same_keys = isinstance(actual, dict) and actual.keys() == expected.keys()
        return same_keys and all(shows(expected[key], actual[key]) for key in expected)
    if not isinstance(expected, Shown):
        return bool(expected == actual)
    if not isinstance(actual, int | float):
        return False
    if not math.isfinite(expected.value):
        return str(float(actual)) == str(expected.value)
    float32_noise = 2e-6 * max(1.0, abs(expected.value)) if isinstance(actual, float) else 0.0
    return abs(actual - expected.value) <= expected.rounding + float32_noise
