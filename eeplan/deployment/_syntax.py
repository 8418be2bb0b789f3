"""Script text as a tree of commands.

`shlex` splits words and removes quotes. It knows nothing of where a command ends, nor of expansions, so one pass
first cuts the text into commands and swaps each expansion for a mark that passes through `shlex` unchanged.
"""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from eeplan.errors import PlanError

MAX_COMMAND = 32 * 1024
MAX_COMMANDS = 10_000
MAX_DEPTH = 32

# A mark is one of the first three, the text that it stands for in hexadecimal, then END.
BARE, QUOTED, UNKNOWN, END, ARRAY, _REDIRECT = "\ue000", "\ue001", "\ue002", "\ue003", "\ue004", "\ue005"
RESERVED = re.compile("[\ue000-\ue005]")
MARK = re.compile(f"([{BARE}{QUOTED}{UNKNOWN}])((?:[0-9a-f][0-9a-f])*){END}")

_PIECE = re.compile(
    r"""(?P<join>\\\n|(?<=\n\n)\n+) | (?P<literal>\\.|'[^']*') | (?P<quote>") | (?P<unclosed>')
      | (?P<expansion>[$`]|[<>]\() | (?P<arithmetic>\(\() | (?P<comment>(?<![^\s;&|(])\#[^\n]*)
      | (?P<document><<-?[ \t]*(?P<literal_tag>['"\\]?)(?P<tag>\w+)['"]?)
      | (?P<placeholder><\w[\w:./-]{0,60}>) | (?P<redirect>(?:(?<!\S)\d|&)?[<>]{1,3}[&|]?[ \t]*)
      | (?P<array>(?<==)\() | (?P<function>\([ \t]*\)) | (?P<end>&&|\|\||;;|[\n;&|()])
      | (?P<odd>[\u2018\u2019\u201c\u201d\u2013\u2014\u2212\xa0\u202f\u200b]) | (?P<plain>[a-zA-Z_./ -]+|.)""",
    re.VERBOSE | re.DOTALL,
)
_IN_QUOTES = re.compile(
    r"""(?P<join>\\\n) | (?P<dollar>\\[$`]) | (?P<quote>") | (?P<expansion>[$`]) | (?P<literal>\\.|[^"$`\\]+|.)""",
    re.VERBOSE | re.DOTALL,
)
_SHORT = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?!$])|`[^`]*`", re.ASCII)
_BRACKETS = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+"|[(){}]""", re.DOTALL)
_CLOSERS = {"if": "fi", "case": "esac", "for": "done", "while": "done", "until": "done", "{": "}", "(": ")"}
_KEYWORDS = {*_CLOSERS, *_CLOSERS.values(), "then", "else", "elif", "do", "!"} - {"for", "case", "(", ")"}


class Command(NamedTuple):
    """`words` still hold marks. `end` is the operator after them; `odd` is an unquoted typographic character.

    `document` is the text of its here-document, and whether that is literal.
    """

    words: list[str]
    line: int
    end: str = "\n"
    comment: str = ""
    odd: str = ""
    document: tuple[str, bool] | None = None


class Block(NamedTuple):
    """A compound command: `head` opens it, and an `if` or a `case` has several `branches`."""

    head: Command
    branches: list[list["Command | Block"]]


def mark(kind: str, text: str) -> str:
    return kind + text.encode(errors="replace").hex() + END


def unmark(found: re.Match[str]) -> str:
    return bytes.fromhex(found[2]).decode(errors="replace")


def expansion_end(text: str, start: int) -> int | None:
    """Where the expansion at `start` ends: `start + 1` for a lone `$`, and None if it is never closed."""
    if short := _SHORT.match(text, start):
        return short.end()
    if (opener := text[start + 1 : start + 2]) not in ("(", "{") or text[start] == "`":
        return start + 1 if text[start] == "$" else None
    depth, closer = 0, ")" if opener == "(" else "}"
    for found in _BRACKETS.finditer(text, start + 1, start + MAX_COMMAND):
        depth += (found[0] == opener) - (found[0] == closer)
        if not depth:
            return found.end()
    return None


def _commands(text: str, line: int) -> Iterator[Command]:
    parts: list[str] = []
    body: tuple[str, bool] | None
    at, first, opened, in_array, comment, odd, body, skip_to = 0, line, 0, False, "", "", None, 0
    text += "\n\n"  # The first may be taken by a last backslash.
    while piece := (_IN_QUOTES if opened else _PIECE).match(text, at):
        kind, found, start, at = piece.lastgroup, piece[0], at, piece.end()
        if kind in ("expansion", "arithmetic"):
            if (end := expansion_end(text, start - (kind == "arithmetic"))) is None:
                raise PlanError(f"line {line}: {text[start : start + 2]!r} is never closed", "close it")
            source, at = text[start:end], end
            if kind == "arithmetic":
                parts.append(f" let {shlex.quote(source)} ")
            elif source != "$" or opened or text[at] not in "'\"":
                parts.append(source if source == "$" else mark(QUOTED if opened else BARE, source))
        elif kind == "placeholder":  # A runbook's <port>, not two redirections.
            parts.append(mark(UNKNOWN, found))
        elif kind == "unclosed":
            raise PlanError(f"line {line}: the quote ' is never closed", "close it")
        elif kind == "quote":
            opened = 0 if opened else line
            parts.append(found)
        elif kind == "comment":
            comment = found
        elif kind == "document":
            top = max(skip_to, text.find("\n", at))  # Its text starts on the next line, and is skipped there.
            last = re.compile(rf"\n\t*+{piece['tag']}$|\Z", re.MULTILINE).search(text, top) or piece
            body, skip_to = (text[top + 1 : last.start()], bool(piece["literal_tag"])), last.end()
        elif kind == "array" or (kind == "end" and in_array):
            in_array = found != ")"
            parts.append(f" {ARRAY} " if kind == "array" else " ")
        elif kind in ("end", "function"):
            if len(source := "".join(parts)) > MAX_COMMAND:
                raise PlanError(
                    f"line {first}: the command is past the limit of {MAX_COMMAND // 1024} KiB", "shorten it"
                )
            words = shlex.split(source) if source.strip() else []
            comment += "".join(word for word in words if word[:1] == _REDIRECT)  # A log's name may tell the side.
            words = [word for word in words if word[:1] != _REDIRECT]
            if words or comment or found != "\n":
                yield Command(words, first, "()" if kind == "function" else found, comment, odd, body)
            at = max(at, skip_to) if found == "\n" else at
            parts, comment, odd, body, first = [], "", "", None, line + text.count("\n", start, at)
        elif kind != "join":
            odd = odd or (found if kind == "odd" else "")
            parts.append(f" {_REDIRECT}" if kind == "redirect" else found[1] if kind == "dollar" else found)
        line += text.count("\n", start, at)
    if opened or in_array:
        what = 'quote "' if opened else "list"
        raise PlanError(f"line {opened or first}: the {what} is never closed", "close it")


def _with_keywords_apart(commands: Iterator[Command]) -> Iterator[Command]:
    for command in commands:
        words, end = command.words, command.end
        while len(words) > 1 and words[0] in _KEYWORDS:
            yield Command(words[:1], command.line)
            words = words[1:]
        if words[:1] == ["function"] and words[2:3] == ["{"]:
            yield Command(words[1:2], command.line, "()")
            yield Command(["{"], command.line)
            words = words[3:]
        yield command._replace(words=words)
        if end in ("(", ")", ";;"):
            yield Command([end], command.line)


def parse(text: str, line: int = 1) -> list[Command | Block]:
    """The commands of `text`, which starts on `line`. A closer without an opener is passed over."""
    stack, in_patterns = [Block(Command(["{"], line), [[]])], False
    for count, command in enumerate(_with_keywords_apart(_commands(text, line))):
        word, block = next(iter(command.words), ""), stack[-1]
        in_patterns = word in ("case", ";;") or (in_patterns and word != ")")
        if count > MAX_COMMANDS or len(stack) > MAX_DEPTH:
            raise PlanError(
                f"line {command.line}: the script has more than {MAX_COMMANDS:,} commands or {MAX_DEPTH} nested blocks",
                "pass only the part that launches the servers",
            )
        if word in _CLOSERS:
            stack.append(Block(command, [[]]))
            block.branches[-1].append(stack[-1])
        elif len(stack) > 1 and word == _CLOSERS[block.head.words[0]]:
            stack.pop()
        elif len(stack) > 1 and word in ("else", "elif", ";;"):
            block.branches.append([command])
        elif block.head.words[0] == "case" and in_patterns and command.end in (")", "|"):
            block.branches[-1].append(Command([], command.line, "pattern", word))
        else:
            block.branches[-1].append(command)
    return stack[0].branches[0]
