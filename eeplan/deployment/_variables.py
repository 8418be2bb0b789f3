"""A script's variables, and the expansions that can be worked out without running anything.

What cannot be worked out stays in the word as an UNKNOWN mark that names it, so it spoils only its own flag.
"""

import ast
import contextlib
import operator
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from eeplan.deployment._syntax import BARE, MARK, MAX_DEPTH, QUOTED, UNKNOWN, expansion_end, mark, unmark
from eeplan.errors import PlanError

IN_FUNCTION = "in a function"  # a key that no variable can have

_MAX_WORK = 1_000_000
_PARAMETER = re.compile(
    r"\$\{?(?P<name>\w+|[@*#])(?:\[(?P<index>[^]]+)\])?(?:(?P<op>:?[-=?+])(?P<word>.*)\}|\}?)", re.S | re.A
)
_DOCUMENT = re.compile(r"\$\(\s*+cat\s*+<<-?\s*+(['\"]?)(\w++)\1[ \t]*+\n(.*)\n\t*+\2\s*+\)", re.S)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),  # The shell rounds towards zero.
    ast.Mod: lambda a, b: a - int(a / b) * b,
}


def unknown(name: str) -> str:
    return mark(UNKNOWN, " ".join(name[:80].split()))


def readable(text: str) -> str:
    """`text` with its marks spelled as in the script."""
    return MARK.sub(unmark, text)


class Variables:
    """Each value is a list of strings: one, unless it is an array. `given` is the caller's environment."""

    def __init__(self, given: Mapping[str, str], work: int) -> None:
        self.given = given
        self.values: ChainMap[str, list[str]] = ChainMap({name: [value] for name, value in given.items()})
        self.assumed: dict[str, str] = {}
        self.work, self._depth = work, 0
        count = max((int(key) for key in "123456789" if key in given), default=0)
        self.values["@"] = [given.get(str(n), unknown(f"${n}")) for n in range(1, count + 1)]

    def spend(self, work: int) -> None:
        """Loops, calls and variables that double themselves all draw on one budget."""
        self.work += work
        if self.work > _MAX_WORK or self._depth > MAX_DEPTH:
            raise PlanError("loops, functions or variables expand too far", "pass the launch commands themselves")

    @contextlib.contextmanager
    def deeper(self) -> Iterator[None]:
        self._depth += 1
        self.spend(20)
        yield
        self._depth -= 1

    def words(self, word: str, *, split: bool = True) -> list[str]:
        """The arguments that `word` becomes."""
        fields, at, kept = [""], 0, not word
        for found in MARK.finditer(word):
            values = self._expand(unmark(found)) if found[1] != UNKNOWN else [found[0]]
            self.spend(sum(len(value) + 10 for value in values))
            if not split:
                values = [" ".join(values)]
            elif found[1] == BARE:
                values = re.split("[ \t\n]+", " ".join(values))
            kept |= found[1] == QUOTED and bool(values)
            fields[-1] += word[at : found.start()] + "".join(values[:1])
            fields += values[1:]
            at = found.end()
        fields[-1] += word[at:]
        return [field for field in fields if field or kept or not split]

    def document(self, text: str, literal: bool) -> str:
        """A here-document, which is `literal` if its tag is quoted."""
        self.spend(len(text))
        return text if literal else self._text(text.replace("\\\n", ""))

    def _text(self, text: str) -> str:
        """`text` as it would expand between double quotes."""
        done, at = "", 0
        while found := re.compile("[$`]").search(text, at):
            end = expansion_end(text, found.start()) or len(text)
            source = text[found.start() : end]
            value = source if source == "$" else " ".join(self._expand(source))
            self.spend(len(value))
            done, at = done + text[at : found.start()] + value, end
        return done + text[at:]

    def _expand(self, source: str) -> list[str]:
        with self.deeper():
            self.spend(len(source))
            if source.startswith("$(("):
                return [self.arithmetic(source[3:-2]) or unknown(source)]
            if found := _DOCUMENT.fullmatch(source):
                return [self.document(found[3], bool(found[1]))]
            if source.startswith("$(seq ") and (ends := re.fullmatch(r"(\d{1,5}) (\d{1,5})", self._text(source[6:-1]))):
                return [str(number) for number in range(int(ends[1]), int(ends[2]) + 1)]
            if found := re.fullmatch(r"\$\{[@*]:([1-9])\}", source):
                return self.values["@"][int(found[1]) - 1 :]
            if (found := re.fullmatch(r"\$\{([#!])(\w+)\[[@*]\]\}", source)) and found[2] in self.values:
                items = self.values[found[2]]
                numbers = [len(items)] if found[1] == "#" else range(len(items))
                return [unknown(source)] if UNKNOWN in "".join(items) else list(map(str, numbers))
            found = _PARAMETER.fullmatch(source)
            return self._parameter(source, **found.groupdict("")) if found else [unknown(source)]

    def shift(self, count: str) -> None:
        self.values["@"] = self.values["@"][int(count or 1) :] if count in ("", *"123456789") else [unknown("$@")]

    def _arguments(self, name: str) -> list[str] | None:
        """A function's are all known. A script is taken to have none but those given, unless it names one."""
        arguments, known = self.values["@"], IN_FUNCTION in self.values
        if name.isdigit():
            found = arguments[int(name[:3]) - 1 :][:1]
            return found if name != "0" and (found or known) else None
        if not arguments and not known:
            self.assumed["$@"] = "''"
        return [str(len(arguments))] if name == "#" else arguments

    def _parameter(self, source: str, name: str, index: str, op: str, word: str) -> list[str]:
        values = self._arguments(name) if name in "@*#" or name.isdigit() else self.values.get(name)
        if values and len(values) == 1 and UNKNOWN in values[0]:
            if name in self.given:
                values = [self.given[name]]
            elif MARK.fullmatch(values[0]) and not name.isdigit() and name not in (cause := readable(values[0])):
                values = [unknown(f"${name} (from {cause})")]
        if values is not None and index not in ("@", "*") and name not in ("@", "*"):
            if not (position := self.arithmetic(index) if index else "0").isdigit():
                return [unknown(source)]
            values = values[int(position) :][:1]
        unset = not values or (op[:1] == ":" and values == [""])
        if op.endswith("+") and values is not None and UNKNOWN not in "".join(values):
            return [] if unset else [self._text(word)]
        if op[-1:] in ("-", "=") and unset:
            default = word[1:-1] if word[:1] in "\"'" and word[-1:] == word[:1] else word
            default = default if word[:1] == "'" else self._text(default)
            if values is None and default:
                self.assumed[name] = default
            if op.endswith("="):
                self.values[name] = [default]
            return [default]
        if values is None or op.endswith("+"):
            return [unknown(source)]
        return values if values or "@" in (name, index) else [""]

    def arithmetic(self, text: str) -> str:
        """The value of a sum, or nothing if a term is unknown."""

        def value(node: ast.expr) -> int:
            if isinstance(node, ast.BinOp):
                return int(_OPERATORS[type(node.op)](value(node.left), value(node.right)))
            if isinstance(node, ast.Name):
                return int(self._parameter(node.id, node.id, "", "", "")[0][:20])
            return int(ast.unparse(node))

        text = self._text(text).strip()
        if not re.fullmatch(r"(?:\s|[-+*/%()]|\d++\b|[A-Za-z_]\w*+){1,60}", text, re.ASCII):
            return ""
        try:
            result = value(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError, KeyError, ArithmeticError):
            return ""
        return str(result) if abs(result) < 2**53 else ""
