"""Expands words. What cannot be worked out without running something becomes a gap."""

import glob
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from eeplan.deployment._gaps import MARK, PLACEHOLDER, UNKNOWN, Gap, from_outside, gaps, only_gap
from eeplan.deployment._shell._arithmetic import calculate
from eeplan.deployment._shell._outside import Files, Outside
from eeplan.deployment._shell._state import ARGUMENTS, OUTSIDE, SHIFTED, State
from eeplan.deployment._shell._tree import (
    Arithmetic,
    Body,
    Parameter,
    Simple,
    Substitution,
    Text,
    VariableAssignment,
    Word,
    plain,
)

MAX_TURNS = 64

_RANGE = re.compile(r"\{(?P<first>0|[1-9]\d{0,4})\.\.(?P<last>0|[1-9]\d{0,4})\}", re.ASCII)
_BRACES = re.compile(r"\{[^{}:]*(,|\.\.)[^{}:]*\}")  # With a colon, it is JSON that lacks its quotes.
_BLANKS = re.compile("[ \t\n]+")


class _Piece(NamedTuple):
    """Part of a word. `splits` at blanks unless quoted; a piece that `starts` a word follows an array's item."""

    text: str
    is_quoted: bool
    splits: bool = False
    starts: bool = False


def _joined(pieces: Sequence[_Piece]) -> str:
    return "".join(f" {piece.text}" if piece.starts else piece.text for piece in pieces)


def _many(text: str) -> str:
    return MARK.sub(lambda found: gaps(found[0])[0]._replace(is_many=True).mark, text)


def _count_is_known(items: Sequence[str]) -> bool:
    return not any(gap.is_many for item in items for gap in gaps(item))


class Words:
    """Expansions may assign, so `state` is the one after them. `walk` looks for launches in a substitution."""

    def __init__(self, state: State, outside: Outside, files: Files, walk: Callable[[Body, State], object]) -> None:
        self.state = state
        self.outside = outside
        self._files = files
        self._walk = walk

    def text(self, word: Word) -> str:
        """As on the right of an assignment."""
        return _joined(self._pieces(word))

    def pattern(self, word: Word) -> str:
        """For `fnmatch`."""
        return "".join(glob.escape(piece.text) if piece.is_quoted else piece.text for piece in self._pieces(word))

    def arguments(self, word: Word, *, as_list: bool = False) -> list[str]:
        """Where the words are `as_list`, their number matters: no unquoted gap or wildcard is taken for one word."""
        if ends := _RANGE.fullmatch(plain(word) or ""):
            numbers = range(int(ends["first"]), int(ends["last"]) + 1)
            if 0 < len(numbers) <= MAX_TURNS:
                return [str(number) for number in numbers]
        bare = "".join(part.text if isinstance(part, Text) and not part.is_quoted else "_" for part in word)
        pieces = self._pieces(word)
        has_wildcard = as_list and any(re.search(r"[*?[]", piece.text) for piece in pieces if not piece.is_quoted)
        has_own_ifs = self.state.get("IFS").items not in (None, (), (" \t\n",))
        has_other_blanks = has_own_ifs and any(piece.splits and self._has_separator(piece.text) for piece in pieces)
        if _BRACES.search(bare) or has_wildcard or has_other_blanks:
            return [Gap("".join(piece.text for piece in pieces), is_many=True).mark]
        fields: list[str | None] = [None]  # None is no word at all, and "" an empty one in quotes.
        for piece in pieces:
            text = _many(piece.text) if as_list and piece.splits else piece.text
            for number, chunk in enumerate(_BLANKS.split(text) if piece.splits else [text]):
                if number or piece.starts:
                    fields.append(None)
                if chunk or piece.is_quoted:
                    fields[-1] = (fields[-1] or "") + chunk
        return [field for field in fields if field is not None]

    def _has_separator(self, text: str) -> bool:
        separators = "".join(self.state.get("IFS").items or ())
        return UNKNOWN in separators or any(character in text for character in f"{separators} \t\n{UNKNOWN}")

    def items(self, name: str) -> tuple[str, ...] | None:
        """A variable's items. What the user gives fills in for what the script leaves open."""
        variable = self.state.get(name)
        text = "".join(variable.items or ())
        is_open = variable.items is None or only_gap(text)
        if is_open or (UNKNOWN in text and name in self.outside.given):
            value = self.outside.value(name)
            if value is not None:
                return tuple(value.split()) if variable.is_array else (value,)
        return variable.items

    def number(self, expression: Word, source: str = "") -> str:
        """The value of some arithmetic, or a gap."""
        text = self.text(expression)
        missing = gaps(text)
        read = []

        def lookup(name: str) -> str:
            items = self.items(name)
            read.append(from_outside(name).mark if items is None else "".join(items[:1]))
            missing.extend(gaps(read[-1]))
            return read[-1]

        result = calculate(MARK.sub("?", text), lookup)
        if re.search("[<>]|[=!]=", text):
            self.outside.note_numbers(*read, *re.findall(r"\d+", MARK.sub("", text)))
        for name, value in result.assigned.items():
            if value is None or self.state.get(name).is_array:
                self.state = self.state.forget([name], "set by arithmetic that is not followed")
            else:
                self.state = self.state.assign(name, [str(value)])
        if result.value is not None:
            return str(result.value)
        variable = next((gap.variable for gap in missing if gap.variable), "")
        return Gap(source or f"(({text}))", variable).mark

    def assign(self, assignment: VariableAssignment) -> None:
        name = assignment.name
        if assignment.elements is not None:
            new = [item for word in assignment.elements for item in self._element(word)]
            old = self.items(name) or () if assignment.appends else ()
            self._store(name, [*old, *new], is_array=True)
            return
        text = self.text(assignment.value)
        if all(isinstance(part, Text) for part in assignment.value) and not assignment.appends:
            text = self.outside.constant(name, text)
        items = list(self.items(name) or ())
        is_array = self.state.get(name).is_array or assignment.index is not None
        at = self.number(assignment.index) if assignment.index is not None else "0"
        if not is_array:
            self._store(name, ["".join(items[:1]) + text if assignment.appends else text])
        elif at.isdigit() and int(at) <= len(items) and _count_is_known(items):
            item = slice(int(at), int(at) + 1)
            items[item] = ["".join(items[item]) + text if assignment.appends else text]
            self._store(name, items, is_array=True)
        else:
            self._store(name, [Gap(f"${name} (set by an index)", name, is_many=True).mark], is_array=True)

    def _element(self, word: Word) -> list[str]:
        first = word[0]
        if isinstance(first, Text) and not first.is_quoted and first.text.startswith("["):  # [index]=value
            return [Gap(self.text(word), is_many=True).mark]
        return self.arguments(word, as_list=True)

    def _store(self, name: str, items: Sequence[str], *, is_array: bool = False) -> None:
        """A gap that no variable settles is from now on named after this one."""

        def named(item: str) -> str:
            if PLACEHOLDER.fullmatch(item):
                return Gap(f"${name} (the placeholder {item})", "" if is_array else name).mark
            gap = only_gap(item)
            if gap and len(items) == 1 and not gap.variable:
                is_many = gap.is_many and (is_array or bool(gap.flags))
                return gap._replace(label=f"${name} (from {gap.label})", variable=name, is_many=is_many).mark
            return item

        self._files.spend(sum(map(len, items)) + len(self.state.variables) // 4)
        self.state = self.state.assign(name, [named(item) for item in items], is_array=is_array)

    def _pieces(self, word: Word) -> list[_Piece]:
        pieces = []
        for part in word:
            if isinstance(part, Text):
                pieces.append(_Piece(part.text, part.is_quoted))
            elif isinstance(part, Arithmetic):
                pieces.append(_Piece(self.number(part.expression, part.source), part.is_quoted))
            elif isinstance(part, Substitution):
                pieces.append(_Piece(self._output(part), part.is_quoted, splits=not part.is_quoted))
            else:
                pieces += self._parameter(part)
        self._files.spend(sum(len(piece.text) // 4 + 2 for piece in pieces))
        return pieces

    def _output(self, part: Substitution) -> str:
        """Only `cat` of a here-document and `seq` are followed."""
        before = self.state
        output = None
        match part.body:
            case [Simple(words=[first], input=document)] if document and plain(first) == "cat":
                output = self.text(document.text).rstrip("\n")
            case [Simple(words=[first, *rest])] if plain(first) == "seq" and 1 <= len(rest) <= 2:
                ends = [self.text(word) for word in rest if not isinstance(word, VariableAssignment)]
                if all(re.fullmatch("-?[0-9]{1,5}", end) for end in ends):
                    start = int(ends[0]) if len(ends) == 2 else 1
                    output = "\n".join(map(str, range(start, int(ends[-1]) + 1)))
                elif missing := gaps("".join(ends)):
                    output = Gap(part.source, missing[0].variable, is_many=True).mark
            case _:
                self._walk(part.body, before)
        self.state = before
        return Gap(part.source, is_many=not part.is_quoted).mark if output is None else output

    def _arguments(self, name: str) -> tuple[str, ...] | None:
        """`$1`, `$@` or `$#`. A script from outside is taken to have no more than those given, unless it names one."""
        items = self.state.get(ARGUMENTS).items or ()
        shifted = "".join(self.state.get(SHIFTED).items or ())
        if name.isdigit():
            at = int(name[:4])
            if not at or not _count_is_known(items[:at]) or UNKNOWN in shifted:
                return (Gap(f"${name}").mark,)
            if at <= len(items) or not shifted:
                return items[at - 1 : at]
            return (from_outside(str(at + int(shifted))).mark,) if shifted != "0" else None
        if shifted and not self.outside.assumes:
            items = (*items, Gap("$@", is_many=True).mark)
        elif shifted == "0" and not items:
            self.outside.assumed["$@"] = "''"
        if name == "#":
            return (str(len(items)) if _count_is_known(items) else Gap("$#").mark,)
        return items

    def _selected(self, part: Parameter) -> tuple[str, ...] | None:
        """The items that the name, the index and the prefix select. None if they come from outside."""
        name = part.name
        unknown = (Gap(part.source).mark,)
        if name.isdigit() or name in ("@", "*", "#"):
            return unknown if part.prefix else self._arguments(name)
        if not re.match("[A-Za-z_]", name):
            return unknown
        if (items := self.items(name)) is None:
            return (Gap(part.source, name).mark,) if part.prefix else None
        variable = next((gap.variable for gap in gaps("".join(items))), "")
        if _is_whole(part):
            if not part.prefix:
                return items
            if not _count_is_known(items):
                return (Gap(part.source, variable, is_many=part.prefix == "!").mark,)
            if part.prefix == "#":
                return (str(len(items)),)
            return tuple(map(str, range(len(items))))  # `${!A[@]}` lists the indices.
        if part.index is not None and not self.state.get(name).is_followed:  # The index may be a key, not a sum.
            return (Gap(part.source, is_many=not part.is_quoted).mark,)
        return self._item(part, items, variable)

    def _item(self, part: Parameter, items: tuple[str, ...], variable: str) -> tuple[str, ...]:
        """The one that the index selects, or none. Setting `variable` settles the gaps in `items`."""
        at = "0" if part.index is None else self.number(part.index, part.source)
        if part.prefix or not at.isdigit():
            return (at if UNKNOWN in at else Gap(part.source).mark,)
        if at != "0" or self.state.get(part.name).is_array:
            if not _count_is_known(items[: int(at) + 1]):
                return (Gap(part.source, variable, is_many=not part.is_quoted).mark,)
            return items[int(at) : int(at) + 1]
        return items[:1]

    def _parameter(self, part: Parameter) -> list[_Piece]:
        items = self._selected(part)
        operator = part.operator
        if operator.endswith(("-", "=", "+")):
            return self._if_set(part, items)
        if operator == ":" and part.name in "@*" and re.fullmatch("[1-9]", first := self.text(part.operand)):
            items = _from_position(int(first), items or (), part)
        elif operator and not operator.endswith("?"):  # It cuts or replaces text, which is not followed.
            items = (Gap(part.source, is_many=_is_whole(part) or not part.is_quoted).mark,)
        return self._as_pieces(part, items)

    def _if_set(self, part: Parameter, items: tuple[str, ...] | None) -> list[_Piece]:
        """`${A-OPERAND}` and `${A=OPERAND}` give the operand if A is not set, and `${A+OPERAND}` if it is."""
        is_alternative = part.operator.endswith("+")
        is_set = _is_set(items, empty_counts=not part.operator.startswith(":"))
        if items is None and self.outside.assumes and not is_alternative:
            is_set = False
        if is_set is None and is_alternative:
            return self._as_pieces(part, (self._perhaps(part, items),))
        if is_set is None:
            self._forget_assigned(part)
            return self._as_pieces(part, (self._either(part, items),))
        gives_operand = is_set if is_alternative else not is_set
        if gives_operand:
            return self._operand(part, is_assumed=items is None)
        return self._as_pieces(part, items if is_set else ())

    def _as_pieces(self, part: Parameter, items: tuple[str, ...] | None) -> list[_Piece]:
        if items is None:
            label = f"${part.name}" if part.operator.endswith("?") else part.source
            items = (Gap(label, part.name, is_many=_is_whole(part)).mark,)
        keeps_items_apart = "@" in (part.name, plain(part.index or ()))
        if part.is_quoted and not keeps_items_apart:
            is_plain = len(items) < 2 or self.state.get("IFS") == OUTSIDE
            items = (" ".join(items) if is_plain else Gap(part.source).mark,)
        return [
            _Piece(item, part.is_quoted, splits=not part.is_quoted, starts=number > 0)
            for number, item in enumerate(items)
        ]

    def _operand(self, part: Parameter, *, is_assumed: bool) -> list[_Piece]:
        pieces = self._pieces(part.operand)
        text = _joined(pieces)
        if is_assumed and text:
            self.outside.assumed[part.name] = text
            self.outside.note_word(part.name, text)
        if part.operator.endswith("="):
            self._store(part.name, [text])
            return [_Piece(text, part.is_quoted, splits=not part.is_quoted)]
        if part.is_quoted:
            return [piece._replace(is_quoted=True, splits=False) for piece in pieces] or [_Piece("", True)]
        return [piece._replace(splits=not piece.is_quoted) for piece in pieces]

    def _forget_assigned(self, part: Parameter) -> None:
        if part.operator.endswith("=") and self.items(part.name) is None:
            self.state = self.state.assign(part.name, [from_outside(part.name).mark])

    def _either(self, part: Parameter, items: Sequence[str] | None) -> str:
        """`${A:-OPERAND}`, where A is not known."""
        gap = next(iter(gaps("".join(items or ()))), from_outside(part.name))
        return gap._replace(flags=()).mark if part.operand else gap.mark

    def _perhaps(self, part: Parameter, items: Sequence[str] | None) -> str:
        """`${A:+OPERAND}`, where A is not known."""
        variable = next((gap.variable for gap in gaps("".join(items or ()))), part.name)
        flags = re.findall(r"(?<!\S)--?[A-Za-z][\w-]*", self.text(part.operand))
        return Gap(part.source, variable, is_many=True, flags=tuple(flags)).mark


def _from_position(first: int, arguments: tuple[str, ...], part: Parameter) -> tuple[str, ...]:
    """`${@:FIRST}`"""
    if not _count_is_known(arguments[: first - 1]):
        return (Gap(part.source, is_many=True).mark,)
    return arguments[first - 1 :]


def _is_whole(part: Parameter) -> bool:
    return part.name in ("@", "*") or plain(part.index or ()) in ("@", "*")


def _is_set(items: Sequence[str] | None, *, empty_counts: bool) -> bool | None:
    if items is None:
        return None
    text = " ".join(items)
    if UNKNOWN in text and not MARK.sub("", text).strip():
        return None
    return bool(items if empty_counts else text)
