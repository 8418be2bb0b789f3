"""What a check says, and how it stands down when a value that it needs is not known."""

from typing import Literal

import attrs

from eeplan.deployment._gaps import brief, gaps

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

Kind = Literal[
    "script",
    "unresolved",
    "impossible",
    "refused",
    "mismatch",
    "instance",
    "ports",
    "devices",
    "memory",
    "regions",
    "mc2",
    "experts",
]


@attrs.frozen
class Finding:
    """`where` is a file and a line, with the server's side; it is empty if the finding is about all servers."""

    severity: Severity
    kind: Kind
    where: str
    message: str


def placed(finding: Finding, where: str) -> Finding:
    return attrs.evolve(finding, where=where)


def unresolved(
    what: str, text: str, outcome: str = "so the checks that need it did not run", file: str = ""
) -> Finding:
    """`what` depends on the gaps in `text`. The arguments of `file` are set apart from those of other scripts."""
    found = list(dict.fromkeys(gaps(text)))
    names = brief(", ".join(gap.label for gap in found))
    cures = []
    for gap in found:
        scope = f"{file}:" if file and gap.variable.isdigit() else ""
        setting = f"pass --set {scope}{gap.variable}=VALUE" if gap.variable else ""
        cures.append(", or ".join(filter(None, (gap.cure, setting))) or "write the value out")
    cure = " and ".join(dict.fromkeys(cures))
    return Finding("warning", "unresolved", "", f"{what} depends on {names}, which is not known, {outcome}; {cure}")


class Unknown(Exception):
    """A check asked for a value that is not known. The cause has a finding of its own, so the check just stops."""
