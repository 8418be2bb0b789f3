"""The fenced shell blocks of a page. Each is typed into a terminal of its own."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eeplan.deployment._launch import MENTIONS_A_LAUNCH, Place, Script, side_named_in
from eeplan.deployment._shell._parser import parse
from eeplan.errors import PlanError

_PROMPT = re.compile(r"^[ \t]*\$ ", re.MULTILINE)
_ASSIGNS = re.compile(r"^[ \t]*(export[ \t]+)?[A-Za-z_]\w*=", re.MULTILINE)
_EXPORT = re.compile(r"^([ \t]*)export[ \t]+(?=\w+=)", re.MULTILINE)


class Block(NamedTuple):
    """`section` is its file and the headings above it. `caption` is the last line of prose before it."""

    file: str
    line: int
    text: str
    section: tuple[str, ...]
    caption: str


def _is_shell(text: str) -> bool:
    try:
        parse(text)
    except PlanError:
        return False
    return True


def scripts(blocks: Sequence[Block]) -> Iterator[Script]:
    """A block that only sets variables holds for the later ones of its page.

    Its exports do so only within its section. Elsewhere they may be meant for another program, so they count as unread.
    """
    settings: list[Block] = []
    for block in blocks:
        text = _PROMPT.sub("", block.text)
        if not MENTIONS_A_LAUNCH.search(text):
            if _ASSIGNS.search(text) and _is_shell(text):
                settings.append(block._replace(text=text))
            continue
        earlier = [each for each in settings if each.file == block.file]
        distant = [each for each in earlier if block.section[: len(each.section)] != each.section]
        place = Place(
            section=block.section,
            is_excerpt=True,
            has_unread_environment=any(_EXPORT.search(each.text) for each in distant),
        )
        prelude = tuple(_EXPORT.sub(r"\1", each.text) if each in distant else each.text for each in earlier)
        hint = side_named_in(block.caption) or side_named_in(block.section[-1])
        yield Script(block.file, text, block.line, prelude, hint, place)
