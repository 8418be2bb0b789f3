"""Reads words: their quotes, and the expansions in them."""

import abc
import bisect
import contextlib
import re
from collections.abc import Iterator
from typing import Self

from eeplan.deployment._gaps import Gap
from eeplan.deployment._shell._tree import Arithmetic, Body, Parameter, Substitution, Text, Word
from eeplan.errors import PlanError

MAX_DEPTH = 40
_Part = Text | Parameter | Arithmetic | Substitution

WORD_ENDS = " \t\n;&|()<>"
# A runbook's <port> is not two redirections. It reads as the variable port.
PLACEHOLDER = r"<(?:[A-Za-z_]|\d++[_a-zA-Z-])(?:[\w:./-]{0,60}|[A-Za-z_ -]{0,60}\w)>"
_TEMPLATE = r"\{\{[^\n{}]{1,120}\}\}"
_NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


class Lexer(abc.ABC):
    """A position in a text that starts on `first_line`."""

    def __init__(self, text: str, first_line: int = 1, depth: int = 0) -> None:
        self.text = text
        self.at = 0
        self._first_line = first_line
        self._line_ends = [found.start() for found in re.finditer("\n", text)]
        self._depth = depth

    @abc.abstractmethod
    def body(self, *closers: str) -> Body:
        """The commands up to one of `closers`, which is left unread; without any, up to the end."""

    @property
    def line(self) -> int:
        return self._first_line + bisect.bisect_left(self._line_ends, self.at)

    def sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := self.sees(pattern):
            self.at = found.end()
        return found

    def close(self, pattern: str, opener: str, line: int) -> None:
        if not self.take(pattern):
            raise PlanError(f"line {line}: {opener} is never closed", "close it")

    def within(self, text: str, line: int) -> Self:
        """A reader of some text that is inside this one."""
        return type(self)(text, line, self._depth + 1)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise PlanError(
                f"line {self.line}: the script nests more than {MAX_DEPTH} deep",
                "pass only the part that launches the servers",
            )
        yield
        self._depth -= 1

    def word(self, ends: str = WORD_ENDS) -> Word:
        """Up to an unquoted character of `ends`."""
        parts: list[_Part] = []
        ordinary = rf"(?:(?!{_TEMPLATE})[^{re.escape(ends)}\\'\"$`<>])++"
        while self.at < len(self.text):
            line = self.line
            if found := self.take(ordinary):
                parts.append(Text(found[0], is_quoted=False))
            elif found := self.take(PLACEHOLDER):
                name = re.sub(r"\W|^(?=\d)", "_", found[0].strip("<>"))
                parts.append(Parameter(found[0], is_quoted=True, name=name))
            elif found := self.take(_TEMPLATE):
                parts.append(Text(Gap(found[0], is_many=True, cure="render the template").mark, is_quoted=True))
            elif self.sees(r"[<>]\("):
                parts.append(self._substitution(is_quoted=True))
            elif self.text[self.at] in ends:
                break
            elif self.take(r"\\(\n|\Z)"):
                continue
            elif found := self.take(r"\\(?P<escaped>.)|'(?P<plain>[^']*)'"):
                parts.append(Text(found["escaped"] or found["plain"], is_quoted=True))
            elif found := self.take(r"\$'((?:[^'\\]|\\.)*+)'"):
                parts.append(Text(_unescaped(found[1]), is_quoted=True))
            elif self.take(r'\$?"'):
                parts += self.quoted('"') or [Text("", is_quoted=True)]
                self.close('"', 'the quote "', line)
            elif self.sees(r"\$?'"):
                raise PlanError(f"line {line}: the quote ' is never closed", "close it")
            else:
                parts.append(self._expansion(is_quoted=False))
        return tuple(parts)

    def quoted(self, end: str = "") -> Word:
        """As between double quotes, up to `end`. A here-document has none."""
        parts: list[_Part] = []
        while self.at < len(self.text) and self.text[self.at] != end:
            if self.take(r"\\\n"):
                continue
            if found := self.take(rf"\\(?P<escaped>[$`\\{end}])|(?P<plain>[^$`\\{end}]+|\\)"):
                parts.append(Text(found["escaped"] or found["plain"], is_quoted=True))
            else:
                parts.append(self._expansion(is_quoted=True))
        return tuple(parts)

    def calculation(self) -> str | None:
        """The text of the `(( ))` that starts here. None if the brackets are those of nested subshells."""
        depth = 0
        for found in re.compile(r"[()]").finditer(self.text, self.at, self.at + 4096):
            depth += 1 if found[0] == "(" else -1
            if depth == 1 and found[0] == ")":
                if not self.text.startswith("))", found.start()):
                    return None
                text = self.text[self.at + 2 : found.start()]
                self.at = found.end() + 1
                return text
        return None

    def _expansion(self, *, is_quoted: bool) -> _Part:
        start = self.at
        line = self.line
        with self.nested():
            if found := self.take(rf"\$({_NAME}|[0-9@*#?!$-])"):
                return Parameter(found[0], is_quoted, found[1])
            if self.sees(r"\$\{"):
                return self._parameter(is_quoted)
            if self.take(r"\$(?=\(\()"):
                if (text := self.calculation()) is not None:
                    return Arithmetic(self.text[start : self.at], is_quoted, self.within(text, line).quoted())
                self.at = start
            if self.sees(r"\$\("):
                return self._substitution(is_quoted)
            if found := self.take(r"\$\[[^]]*\]"):
                return Arithmetic(found[0], is_quoted, self.within(found[0][2:-1], line).quoted())
            if self.take("`"):
                self.close(r"(?:[^`\\]|\\.)*+`", "`", line)
                return Substitution(self.text[start : self.at], is_quoted, ())
        self.at += 1
        return Text(self.text[start], is_quoted)

    def _substitution(self, is_quoted: bool) -> Substitution:
        start = self.at
        line = self.line
        self.at += 2
        body = self.body(")")
        self.close(r"\)", self.text[start : start + 2], line)
        return Substitution(self.text[start : self.at], is_quoted, body if self.text[start] == "$" else ())

    def _parameter(self, is_quoted: bool) -> Parameter:
        start = self.at
        line = self.line
        head = self.take(rf"\$\{{(?P<prefix>[#!](?!\}}))?(?P<name>{_NAME}|\d+|[@*#?!$-])?")
        assert head
        index = None
        if self.take(r"\["):
            index = self.word("]")
            self.close(r"\]", "[", line)
        found = self.take(r":?[-=?+]|[^}'\"$`\\]")
        operand_start = self.at
        operand = self.word("}")
        if is_quoted:
            operand = _between_quotes(operand, self.text[operand_start : self.at])
        self.close(r"\}", "${", line)
        source = self.text[start : self.at]
        return Parameter(
            source=source,
            is_quoted=is_quoted,
            name=head["name"] or "",
            prefix=head["prefix"] or "",
            index=index,
            operator=found[0] if found else "",
            operand=operand,
        )


def _between_quotes(operand: Word, source: str) -> Word:
    """In "${A:-OPERAND}", single quotes and backslashes mean something else than in a word."""
    if re.search(r"'|\\[^\"$\\]", source):
        return (Text(Gap(source).mark, is_quoted=True),)
    return operand


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1]) or Gap(found[0]).mark, text, flags=re.DOTALL)
