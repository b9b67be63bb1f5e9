"""Turns a docstring's formula, which reads as Python, into MathML. Browsers draw that unaided."""

import ast
import html
import re

_GREEK = {"beta": "β", "epsilon": "ε", "gamma": "γ"}  # noqa: RUF001
_OPERATORS = {ast.Add: "+", ast.Sub: "&minus;", ast.Mult: "&sdot;", ast.MatMult: "&times;"}
_SUM, _PRODUCT, _POWER, _ATOM = range(4)
_OPENING_CODE = re.compile(r"(<p>|<li>|</math>(?:,| and|, or) )<code>([^<]+)</code>")


def in_page(page: str) -> str:
    """Draws the formulas that open a paragraph or a list item, and any joined to them."""

    def drawn(match: re.Match[str]) -> str:
        formula = mathml(html.unescape(match[2]))
        return match[0] if formula is None else match[1] + formula

    return _OPENING_CODE.sub(drawn, _OPENING_CODE.sub(drawn, page))


def mathml(source: str) -> str | None:
    """Returns `None` unless `source` is an equation or a sum, in the arithmetic known here."""
    sides = " ".join(source.split()).replace(" . ", " @ ").split(" = ")
    try:
        trees = [ast.parse(side, mode="eval").body for side in sides]
        if len(trees) == 1 and not (isinstance(trees[0], ast.BinOp) and "(" in source):
            return None
        row = "<mo>=</mo>".join(map(_drawn, trees))
    except (SyntaxError, NotImplementedError):
        return None
    return f'<math aria-label="{html.escape(source)}">{row}</math>'


def _row(*parts: str) -> str:
    return f"<mrow>{''.join(parts)}</mrow>"


def _between(opening: str, inside: str, closing: str) -> str:
    tag = "<mo>" if "<mfrac>" in inside else '<mo stretchy="false">'
    return _row(f"{tag}{opening}</mo>", inside, f"{tag}{closing}</mo>")


def _binding(node: ast.expr) -> int:
    match node:
        case ast.BinOp(op=ast.Add() | ast.Sub()) | ast.UnaryOp():
            return _SUM
        case ast.BinOp(op=ast.Mult() | ast.MatMult()):
            return _PRODUCT
        case ast.BinOp():
            return _POWER
    return _ATOM


def _operand(node: ast.expr, binding: int) -> str:
    return _drawn(node) if _binding(node) >= binding else _between("(", _drawn(node), ")")


def _drawn(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return f"<mi>{_GREEK.get(name, name)}</mi>"
        case ast.Constant(int() | float() as number):
            return f"<mn>{number}</mn>"
        case ast.Tuple(items):
            return _row("<mo>,</mo>".join(map(_drawn, items)))
        case ast.List(items):
            return _between("[", _drawn(ast.Tuple(items)), "]")
        case ast.Subscript(value, index):
            return f"<msub>{_operand(value, _ATOM)}{_drawn(index)}</msub>"
        case ast.Attribute(value, "T"):
            return f"<msup>{_operand(value, _ATOM)}<mo>&top;</mo></msup>"
        case ast.UnaryOp(ast.USub(), value):
            return _row("<mo>&minus;</mo>", _operand(value, _PRODUCT))
        case ast.BinOp(left, ast.Div(), right):
            return f"<mfrac>{_drawn(left)}{_drawn(right)}</mfrac>"
        case ast.BinOp(left, ast.Pow(), right):
            return f"<msup>{_operand(left, _ATOM)}{_drawn(right)}</msup>"
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            sign, binding = f"<mo>{_OPERATORS[type(operator)]}</mo>", _binding(node)
            return _row(_operand(left, binding), sign, _operand(right, binding + 1))
        case ast.Call(ast.Name("sqrt"), [value], []):
            return f"<msqrt>{_drawn(value)}</msqrt>"
        case ast.Call(ast.Name("abs"), [value], []):
            return _between("|", _drawn(value), "|")
        case ast.Call(ast.Name("sum"), [value], []):
            return _row("<mo>&sum;</mo>", _between("(", _drawn(value), ")"))
        case ast.Call(ast.Name() as function, arguments, []):
            return _row(_drawn(function), _between("(", _drawn(ast.Tuple(arguments)), ")"))
    raise NotImplementedError(ast.dump(node))
