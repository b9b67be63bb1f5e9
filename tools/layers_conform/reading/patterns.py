"""Shape patterns such as `Float[*batch depth]`, in jaxtyping's grammar."""

import ast
import dataclasses
import re
from collections.abc import Mapping, MutableMapping
from typing import Any

DTYPES = ("Float", "Int", "Bool", "Num")

_TENSOR = re.compile(r"(\w+)\[([^\[\]]*)\]")
_REPEATED = re.compile(r"\[\s*(\w+\[[^\[\]]*\])\s*\]\s*\*\s*(\S+)")
_LISTED = re.compile(r"\[\s*\w+\[[^\[\]]*\](\s*,\s*\w+\[[^\[\]]*\])*\s*\]")
_ARITHMETIC = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
_OPERANDS = (ast.Name, ast.Load, ast.Constant)


@dataclasses.dataclass(frozen=True)
class Dimension:
    """One entry of a pattern: a name, a number or arithmetic on them.

    An anonymous entry (`_` or `...`) has an empty `expression`.
    """

    expression: str
    variadic: bool = False
    broadcasts: bool = False

    @property
    def is_name(self) -> bool:
        return self.expression.isidentifier()

    @property
    def names(self) -> list[str]:
        return re.findall(r"[^\W\d]\w*", self.expression)

    def evaluate(self, sizes: Mapping[str, Any]) -> tuple[int, ...]:
        """Returns the sizes of the axes that this entry stands for."""
        value = eval(self.expression, {"__builtins__": {}}, dict(sizes))  # Arithmetic alone.
        return tuple(int(size) for size in (value if self.variadic else [value]))


@dataclasses.dataclass(frozen=True)
class TensorPattern:
    """The kind of dtype and the shape of one tensor."""

    dtype: str
    dimensions: tuple[Dimension, ...]

    def matches(self, shape: tuple[int, ...], sizes: MutableMapping[str, Any]) -> bool:
        """Whether `shape` fits. Names that are new to `sizes` are bound there."""
        spare = len(shape) - sum(not dimension.variadic for dimension in self.dimensions)
        if spare < 0 or (spare and not any(d.variadic for d in self.dimensions)):
            return False
        for dimension in self.dimensions:
            count = spare if dimension.variadic else 1
            found, shape = shape[:count], shape[count:]
            if dimension.is_name and dimension.expression not in sizes:
                sizes[dimension.expression] = found if dimension.variadic else found[0]
            elif dimension.broadcasts and set(found) <= {1}:
                continue
            elif dimension.expression and found != dimension.evaluate(sizes):
                return False
        return True


@dataclasses.dataclass(frozen=True)
class Pattern:
    """One tensor, or a list of them. `count` repeats the only element."""

    elements: tuple[TensorPattern, ...]
    is_list: bool = False
    count: Dimension | None = None

    @property
    def dimensions(self) -> list[Dimension]:
        own = [dimension for element in self.elements for dimension in element.dimensions]
        return own if self.count is None else [self.count, *own]

    def expand(self, sizes: Mapping[str, Any]) -> tuple[TensorPattern, ...]:
        """Returns a pattern for each tensor."""
        return self.elements * (1 if self.count is None else self.count.evaluate(sizes)[0])


def leading_pattern(description: str) -> Pattern | None:
    """Parses the pattern that opens `description`, if one does.

    Raises:
        ValueError: If something that looks like a pattern is malformed.
    """
    description = " ".join(description.split())
    if re.match(rf"\[?({'|'.join(DTYPES)})\[", description):
        raise ValueError("A shape pattern goes in backticks, as in `Float[batch depth]`.")
    if not re.match(r"`\[?\s*([A-Z]\w*|float|int|bool|num)\[", description):
        return None
    text = description[1:].partition("`")[0]
    if _TENSOR.fullmatch(text):
        return Pattern((_tensor(text),))
    if repeated := _REPEATED.fullmatch(text):
        return Pattern((_tensor(repeated[1]),), is_list=True, count=_dimension(repeated[2]))
    if _LISTED.fullmatch(text):
        return Pattern(tuple(_tensor(m[0]) for m in _TENSOR.finditer(text)), is_list=True)
    raise ValueError(
        f"Cannot read the shape pattern `{text}`. Write `Float[batch depth]`, "
        "`[Float[batch depth], Bool[batch]]` or `[Float[batch depth]] * count`."
    )


def _tensor(text: str) -> TensorPattern:
    dtype, _, entries = text[:-1].partition("[")
    if dtype not in DTYPES:
        raise ValueError(f"`{text}` must start with one of {', '.join(DTYPES)}.")
    if "," in entries:
        raise ValueError(f"Separate the axes of `{text}` with spaces, not commas.")
    dimensions = tuple(_dimension(entry) for entry in entries.split())
    if sum(dimension.variadic for dimension in dimensions) > 1:
        raise ValueError(f"`{text}` has more than one `*name` or `...`. Keep one.")
    return TensorPattern(dtype, dimensions)


def _dimension(entry: str) -> Dimension:
    if entry == "...":
        return Dimension("", variadic=True)
    body = entry.rpartition("=")[2]  # `rows=4` only documents the 4.
    expression = body.lstrip("*#")
    modifiers = body.removesuffix(expression)
    if expression.startswith("_"):
        return Dimension("", variadic="*" in modifiers)
    # Arguments and dimensions share one namespace, so `{filters}` is just a name.
    expression = expression.replace("{", "").replace("}", "")
    try:
        nodes = list(ast.walk(ast.parse(expression, mode="eval")))
    except SyntaxError:
        nodes = []
    if not nodes or not all(isinstance(node, _ARITHMETIC + _OPERANDS) for node in nodes):
        raise ValueError(
            f"Cannot read the axis `{entry}`. Write a name, a number, or arithmetic on them "
            "without spaces, such as `2*depth`."
        )
    return Dimension(expression, variadic="*" in modifiers, broadcasts="#" in modifiers)
