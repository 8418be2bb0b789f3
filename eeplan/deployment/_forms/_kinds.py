"""Tells a file's form from its name, or else from its look. What is not shell is never parsed as shell."""

import re
from typing import Literal

from eeplan.deployment._gaps import brief
from eeplan.deployment._launch import file_name
from eeplan.errors import PlanError

Kind = Literal["shell", "YAML", "Markdown"]

_BY_NAME = {
    "shell": r".*\.(sh|bash|zsh|slurm|sbatch|pbs)",
    "YAML": r".*\.(ya?ml|json)",
    "Markdown": r".*\.(mdx?|markdown)",
    "Python": r".*\.py",
    "a notebook": r".*\.ipynb",
    "a Dockerfile": r"(docker|container)file(\..*)?|.*\.dockerfile",
    "a Makefile": r"(gnu)?makefile|.*\.mk",
    "a Justfile": r"\.?justfile|.*\.just",
    "a template": r".*\.(j2|jinja2?|tpl|tmpl|gotmpl)",
    "TOML": r".*\.toml",
    "Terraform": r".*\.(tf|hcl|nomad)",
    "a systemd unit": r".*\.service",
    "an INI file": r".*\.(ini|cfg|conf)",
    "a script for another shell": r".*\.(fish|t?csh|nu)",
    "a Windows script": r".*\.(ps1|bat)",
    "reStructuredText": r".*\.rst",
    "HTML or XML": r".*\.(html?|xml)",
    "source code": r".*\.(go|js|jsx|ts|tsx|rs|rb|java|pl|jsonnet)",
}
_FIRST_LINE = r"(?:[ \t]*+(?:#[^\n]*+)?\n)*+"  # after comments and blank lines
_BY_LOOK = {
    "shell": r"\A#![^\n]*\b(ba|z|da)?sh\b",
    "Python": rf"\A#![^\n]*python|\A{_FIRST_LINE}(\"\"\"|import \w|from [\w.]+ import )",
    "a script for another interpreter": r"\A#![^\n]*\b(perl|ruby|node|fish|t?csh|pwsh|make|just)\b",
    "Markdown": r"^[ \t]*```",
    "YAML": rf"\A{_FIRST_LINE}(---\s|(- )?[\w.-]+:(\s|\Z)|\{{\s*\")",
    "a Dockerfile": rf"\A{_FIRST_LINE}(FROM|ARG) \S",
    "an INI file": rf"\A{_FIRST_LINE}\[[\w.:-]+\]\s*\n",
    "HTML or XML": r"\A\s*<(!doctype|html|\?xml)",
}


def kind_of(name: str, text: str) -> Kind:
    """Refuses any other form by its name."""
    by_name = (kind for kind, pattern in _BY_NAME.items() if re.fullmatch(pattern, file_name(name), re.IGNORECASE))
    by_look = (kind for kind, pattern in _BY_LOOK.items() if re.search(pattern, text, re.MULTILINE))
    kind = next(by_name, None) or next(by_look, "shell")
    if kind == "shell" and re.search(r"\A(?:[ \t]*+(?:#(?!!)[^\n]*+)?\n)*+(---\n)?(apiVersion|services):", text):
        kind = "YAML"
    match kind:
        case "shell" | "YAML" | "Markdown":
            return kind
    raise PlanError(
        f"{brief(name)} is {kind}, which is not read",
        "pass its launch commands as a shell script, a YAML manifest or a Markdown page",
        field="scripts",
    )
