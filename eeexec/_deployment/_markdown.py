"""The fenced blocks of a Markdown page, each under its headings."""

import re
import textwrap
from collections.abc import Iterator

from markdown_it import MarkdownIt

from eeexec._deployment import _yaml
from eeplan import PlanError
from eeplan.deployment._forms._runbook import Block
from eeplan.deployment._gather import Source
from eeplan.deployment._launch import MENTIONS_A_LAUNCH

_SHELL = ("", "sh", "bash", "shell", "zsh", "console", "shell-session", "shellscript", "slurm", "text")
# Sphinx's and Docusaurus's containers are fences around other fences.
_DIRECTIVE = re.compile(
    r"^[ \t]*`{4,}(\{[\w-]+\}[^\n]*)?$|^[ \t]*:(substitutions|sync|linenos|caption):[^\n]*$", re.MULTILINE
)


def sources(file: str, text: str) -> Iterator[Source]:
    """MkDocs's tabs indent their fences and MDX wraps them in tags, so neither counts as code or HTML here."""
    tokens = MarkdownIt().disable(["code", "html_block", "lheading", "inline"]).parse(_DIRECTIVE.sub("", text))
    headings: list[tuple[str, str]] = []  # (tag, title), from "h1" down
    caption = ""
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "inline":
            caption = token.content.split("\n")[-1]
            if before and before.type == "heading_open":
                headings = [(tag, title) for tag, title in headings if tag < before.tag]
                headings.append((before.tag, f"{token.map} {caption}"))  # Its lines tell equal titles apart.
        elif token.type == "fence" and token.map:
            section = (file, *(title for _, title in headings))
            fence_line, _ = token.map  # counted from 0
            yield from _fenced(file, fence_line + 2, token.info, textwrap.dedent(token.content), section, caption)


def _fenced(file: str, line: int, info: str, text: str, section: tuple[str, ...], caption: str) -> Iterator[Source]:
    language = re.match(r"\s*(?:\{code-block\}\s*)?([\w-]*)", info)[1].lower()  # type: ignore[index]
    if language in ("yaml", "yml") or (not language and text.startswith("apiVersion:")):
        first_line, _, _ = text.partition("\n")
        name = _yaml.name_in(f"{caption} {info} {first_line}")
        try:
            yield from list(_yaml.documents(file, text, line, section, name, is_excerpt=True))
        except PlanError:
            if MENTIONS_A_LAUNCH.search(text):
                raise
    elif language in _SHELL:
        yield Block(file, line, text, section, caption)
        yield from _yaml.here_documents(file, text, line, section, is_excerpt=True)
