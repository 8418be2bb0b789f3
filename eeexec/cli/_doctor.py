"""Say which frameworks, transfer engines and devices this environment has, and which of eeplan's parts fit them.

Run it where the server runs, with the server's variables. Each part is really applied, in a process of its own that
starts no server. The exit status is 1 if a finding is an error.

With --device it also runs each path that touches a device, on this machine's devices or on torchrun's ranks, and
prints a report to paste into a bug. That takes a few minutes, and needs devices that no server is using.

examples:
  eeplan doctor
  eeplan doctor --device cuda
  torchrun --nproc-per-node 8 --no-python eeplan doctor --device npu
  EEPLAN=kv,experts eeplan doctor --json     a part that is asked for and does not fit is an error
"""

import argparse
import importlib.util
import itertools
import json
import sys
from collections.abc import Iterator

from eeexec.cli import _findings
from eeexec.cli._findings import Diagnosis
from eeplan import PlanError
from eeplan.views._text import plural

_LONGEST_TIMEOUT = 86400
_CHECKS = ("pack", "torch", "mooncake", "nixl", "step", "sleep", "resize", "killed-peer")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--timeout", type=float, default=180, metavar="SECONDS", help="for each process that it starts (default: 180)")
    add("--device", choices=("cpu", "cuda", "npu"), help="also run each device path on it")
    add("--only", choices=_CHECKS, action="append", help="with --device, run this check alone; may be repeated")
    add("--json", action="store_true", help="print JSON instead of text")


def _show(finding: Diagnosis) -> None:
    text = f"{finding.status:8} {finding.subject:20} {finding.found}"
    if finding.cure:
        text += f"\n{'':29} -> {finding.cure}"
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def _count(findings: list[Diagnosis], status: _findings.Status) -> str:
    return plural([finding.status for finding in findings].count(status), status)


def _environment(timeout: float) -> Iterator[Diagnosis]:
    return itertools.chain(
        _findings.variable(),
        _findings.frameworks(timeout),
        _findings.torch_and_devices(timeout),
        _findings.engines(timeout),
    )


def run(args: argparse.Namespace) -> int:
    if not 0 < args.timeout <= _LONGEST_TIMEOUT:
        raise PlanError(
            f"--timeout {args.timeout:g} is no deadline",
            f"pass seconds above 0, up to {_LONGEST_TIMEOUT}",
            field="--timeout",
        )
    if args.only and not args.device:
        raise PlanError("--only chooses among the checks of a device", "add --device", field="--only")
    if not args.device:
        return _report(_environment(args.timeout), args)
    if importlib.util.find_spec("torch") is None:
        raise PlanError("--device needs torch", "install eeplan with its exec extra", field="--device")
    from eeexec.cli._device_runs import Launcher, versions

    launcher = Launcher(args.device, args.timeout)
    checks = launcher.run([name for name in _CHECKS if name in (args.only or _CHECKS)])
    if not launcher.speaks:
        list(checks)
        return 0  # Rank 0 gives the verdict. At a failure here, torchrun would end it before it has.
    return _report(itertools.chain(versions(), checks, _environment(args.timeout)), args)


def _report(found: Iterator[Diagnosis], args: argparse.Namespace) -> int:
    findings = []
    for finding in found:
        findings.append(finding)
        if not args.json:
            _show(finding)
    if args.json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}, indent=2))
    else:
        print(f"{_count(findings, 'error')}, {_count(findings, 'warning')}")
    return 1 if any(finding.status == "error" for finding in findings) else 0
