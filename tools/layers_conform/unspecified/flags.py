"""What a user says of a target that has no spec, and how `--inputs` and `--arguments` read."""

import ast
import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layers_conform.errors import UsageError
from layers_conform.reading.patterns import Pattern, leading_pattern
from layers_conform.targets import Adapter
from layers_specs import Array, Shape, choice

_INPUT = re.compile(r"(?:(\w+)\s*[:=]\s*)?(.*?)(?:\s*(<\s*\w+|>\s*0))?", re.DOTALL)
_EXAMPLE = "'Float[batch time 4]', or 'x: Float[batch depth], gain: Float[depth]'"
# The judge's own words, which a rule or a reference may ask for.
_RESERVED = (
    "cotangent",
    "mask",
    "noise",
    "outputs",
    "rng",
    "seed",
    "self",
    "shape",
    "training",
    "weights",
)


@dataclasses.dataclass(frozen=True)
class Input:
    """One tensor argument.

    Attributes:
        given_name: What the user calls it.
        bound: As written: `"> 0"` for floats, and `"< classes"` or `"< 10"` for integers.
    """

    given_name: str
    pattern: Pattern
    bound: str = ""

    @property
    def name(self) -> str:
        return f"{self.given_name}_" if self.given_name in _RESERVED else self.given_name

    @property
    def limit(self) -> str:
        return self.bound[1:].strip()

    def rule(self) -> Callable[..., Array] | None:
        """Draws its values, unless they are the usual ones."""
        if self.bound.startswith(">"):
            return lambda rng, shape: np.exp(rng.normal(size=shape))
        if not all(element.dtype in ("Int", "Num") for element in self.pattern.elements):
            return None
        limit = self.limit or "2"  # 0 and 1 are valid as nearly any id.

        def draw(rng: np.random.Generator, shape: Shape, **sizes: int) -> Array:
            return rng.integers(0, sizes.get(limit) or int(limit), shape)

        return asking_for(draw, ["rng", "shape", *[limit] * limit.isidentifier()])


@dataclasses.dataclass(frozen=True)
class Description:
    """What the user says of a target that has no spec. The fields are the command's flags."""

    target: Adapter
    is_layer: bool
    reference: Adapter | None = None
    is_numpy: bool = False
    inputs: str | None = None
    arguments: str | None = None
    forward_only: bool = False


def name_of(adapter: Adapter) -> str:
    value = getattr(adapter.implementation, "func", adapter.implementation)
    return str(getattr(value, "__name__", type(value).__name__))


def asking_for(function: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
    """Gives a function that takes any keywords the signature by which the judge fills it in."""
    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def axis_names(inputs: Sequence[Input]) -> list[str]:
    """The names of single axes, in order."""
    dimensions = [d for each in inputs for e in each.pattern.elements for d in e.dimensions]
    return list(dict.fromkeys(n for d in dimensions if not d.variadic for n in d.names))


def read_inputs(text: str, parameters: Sequence[str] = ()) -> list[Input]:
    """An input without a name gets that of its place among `parameters`."""
    inputs: list[Input] = []
    pieces = _split(text)
    for place, piece in enumerate(pieces):
        name, written, bound = _INPUT.fullmatch(piece.strip()).groups()  # type: ignore[union-attr]
        try:
            pattern = leading_pattern(f"`{written}`")
        except ValueError as error:
            raise UsageError(f"--inputs: {error}") from None
        if pattern is None:
            raise UsageError(f"--inputs: {piece.strip()!r} is no shape pattern. Try {_EXAMPLE}.")
        is_free = place < len(parameters) and not re.search(rf"\b{parameters[place]}\b", text)
        unnamed = parameters[place] if is_free else f"inputs_{place}"
        inputs.append(
            Input(name or ("inputs" if len(pieces) == 1 else unnamed), pattern, bound or "")
        )
    _check(inputs)
    return inputs


def _split(text: str) -> list[str]:
    """Splits at the commas and semicolons that are outside brackets."""
    pieces, depth = [""], 0
    for character in text:
        depth += (character == "[") - (character == "]")
        if character in ",;" and not depth:
            pieces.append("")
        else:
            pieces[-1] += character
    return [piece for piece in pieces if piece.strip()] or [text]


def _check(inputs: list[Input]) -> None:
    axes = {name for each in inputs for d in each.pattern.dimensions for name in d.names}
    for name in sorted(axes & {*_RESERVED}):
        raise UsageError(f"--inputs: the judge has its own use for `{name}`. Rename that axis.")
    taken = set(axes)
    for each in inputs:
        if each.name in taken:
            raise UsageError(f"--inputs: `{each.name}` names two things. Rename one.")
        taken.add(each.name)
        kinds = {element.dtype for element in each.pattern.elements}
        if each.bound and kinds != ({"Float"} if each.bound.startswith(">") else {"Int"}):
            raise UsageError(
                f"--inputs: {each.given_name} cannot be `{each.bound}`. Floats may be `> 0`, and "
                "integers `< n`."
            )
        is_limit = each.limit in axis_names(inputs) or (each.limit.isdecimal() and int(each.limit))
        if each.bound.startswith("<") and not is_limit:
            raise UsageError(f"--inputs: in `{each.bound}`, give an axis or a positive number.")


def read_arguments(text: str, axes: Sequence[str]) -> dict[str, Any]:
    """Returns a rule for each argument. One that names axes follows their sizes."""
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args and all(k.arg for k in call.keywords):
            return {str(each.arg): _rule(each.value, axes) for each in call.keywords}
    except (SyntaxError, ValueError):
        pass
    raise UsageError(
        f"Cannot read --arguments={text!r}. Give keywords with literal values or the names of "
        "axes, as in --arguments='units=4, features=depth, activation=\"relu\"'."
    )


def _rule(node: ast.expr, axes: Sequence[str]) -> Any:
    names = sorted({each.id for each in ast.walk(node) if isinstance(each, ast.Name)})
    if not names:
        return choice(ast.literal_eval(node))
    allowed = (
        ast.Name,
        ast.Load,
        ast.Constant,
        ast.BinOp,
        ast.UnaryOp,
        ast.operator,
        ast.unaryop,
        ast.Tuple,
        ast.List,
    )
    if not set(names) <= set(axes) or not all(isinstance(n, allowed) for n in ast.walk(node)):
        raise ValueError
    code = compile(ast.Expression(node), "--arguments", "eval")
    return asking_for(
        lambda **sizes: eval(code, {"__builtins__": {}}, sizes), names
    )  # Arithmetic alone.
