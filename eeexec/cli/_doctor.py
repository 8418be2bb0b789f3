"""Say which frameworks, transfer engines and devices this environment has, and which of eeplan's parts fit them.

Run it where the server runs, with the server's variables. Each part is really applied, in a process of its own that
starts no server. The exit status is 1 if a finding is an error.

examples:
  eeplan doctor
  EEPLAN=kv,experts eeplan doctor --json     a part that is asked for and does not fit is an error
"""

import argparse
import itertools
import json
import sys

from eeexec.cli import _findings
from eeexec.cli._findings import Finding
from eeplan import PlanError

_LONGEST_TIMEOUT = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--timeout", type=float, default=180, metavar="SECONDS", help="for each process that it starts (default: 180)")
    add("--json", action="store_true", help="print JSON instead of text")


def _show(finding: Finding) -> None:
    text = f"{finding.status:8} {finding.subject:20} {finding.found}"
    if finding.cure:
        text += f"\n{'':29} -> {finding.cure}"
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def _count(findings: list[Finding], status: str) -> str:
    count = sum(finding.status == status for finding in findings)
    return f"{count} {status}" + ("" if count == 1 else "s")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.timeout <= _LONGEST_TIMEOUT:
        raise PlanError(
            f"--timeout {args.timeout:g} is no deadline",
            f"pass seconds above 0, up to {_LONGEST_TIMEOUT}",
            field="--timeout",
        )
    findings = []
    for finding in itertools.chain(
        _findings.variable(),
        _findings.frameworks(args.timeout),
        _findings.torch_and_devices(args.timeout),
        _findings.engines(args.timeout),
    ):
        findings.append(finding)
        if not args.json:
            _show(finding)
    if args.json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}, indent=2))
    else:
        print(f"{_count(findings, 'error')}, {_count(findings, 'warning')}")
    return 1 if any(finding.status == "error" for finding in findings) else 0
