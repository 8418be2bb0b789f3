"""What a check says, and how it stands down when a value that it needs is not known."""

from typing import Literal

import attrs

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

Kind = Literal["script", "unresolved", "impossible", "refused", "mismatch", "ports", "regions", "mc2", "experts"]


@attrs.frozen
class Finding:
    """`where` is a file and a line, with the server's side; it is empty if the finding is about all servers."""

    severity: Severity
    kind: Kind
    where: str
    message: str


class Unknown(Exception):
    """A check asked for a value that is not known. The cause has a finding of its own, so the check just stops."""
