"""Sums, comparisons, and the statements `x = SUM`, `x += SUM` and `x++`. Python's parser reads the sums."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_NAME = r"[A-Za-z_]\w*+"
_STATEMENT = re.compile(
    rf"(?P<name>{_NAME})\s*+(?:(?P<after>\+\+|--)|(?P<sign>[-+*/%]?)=(?!=)(?P<sum>.+))|(?P<before>\+\+|--)\s*+(?P<late>{_NAME})",
    re.DOTALL | re.ASCII,
)
_ASSIGNS = re.compile(r"\+\+|--|(?<![<>=!])=(?!=)|<<=|>>=")
_FOLLOWED = re.compile(rf"(?:\s|[-+*/%()]|[<>]=?|[=!]=|&&|\|\||\d++\b|{_NAME}){{1,80}}+", re.ASCII)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),  # The shell rounds towards zero.
    ast.Mod: lambda a, b: a - int(a / b) * b,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: all,
    ast.Or: any,
}
_LARGEST = 2**53


class Calculated(NamedTuple):
    """`value` is None if it is not known, and so is each of the `assigned`."""

    value: int | None
    assigned: dict[str, int | None]


def calculate(text: str, lookup: Callable[[str], str]) -> Calculated:
    found = _STATEMENT.fullmatch(text.strip())
    is_one_statement = found and not _ASSIGNS.search(found["sum"] or "") and "," not in text
    if not found or not is_one_statement:
        changed = re.findall(_NAME, text) if _ASSIGNS.search(text) else []
        return Calculated(None if changed else _sum(text, lookup), dict.fromkeys(changed))
    name = found["name"] or found["late"]
    if step := found["after"] or found["before"]:
        new = _sum(f"{name} {step[0]} 1", lookup)
    else:
        new = _sum(f"{name} {found['sign']} ({found['sum']})" if found["sign"] else found["sum"], lookup)
    return Calculated(_sum(name, lookup) if found["after"] else new, {name: new})


def _sum(text: str, lookup: Callable[[str], str]) -> int | None:
    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                result = number
            case ast.Name(name) if re.fullmatch("0|-?[1-9][0-9]{0,15}", digits := lookup(name[1:]) or "0"):
                result = int(digits)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                result = int(_OPERATORS[type(sign)](value(left), value(right)))
            case ast.UnaryOp(sign, operand):
                result = _OPERATORS[type(sign)](value(operand))
            case ast.BoolOp(sign, operands):
                result = int(_OPERATORS[type(sign)](map(value, operands)))
            case _:
                raise ValueError
        if abs(result) >= _LARGEST:
            raise ValueError
        return result

    if not _FOLLOWED.fullmatch(text):
        return None
    python = re.sub(_NAME, r"_\g<0>", " ".join(text.split()))  # So that no name is one of Python's keywords.
    try:
        return value(ast.parse(python.replace("&&", " and ").replace("||", " or "), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ArithmeticError):
        return None
