"""Find the mistakes in a vLLM, vllm-ascend or SGLang deployment, and report what a KV transfer will cost.

It reads shell scripts, Kubernetes manifests, compose files, recipes and Markdown runbooks, of 256 KiB each. They are
parsed, never run. The exit status is 1 if a finding is an error.

examples:
  eeplan check launch.sh --model deepseek-v3
  eeplan check prefill.sh decode.sh --tokens 32k --link-gbps 400 --memory-gib 80
  eeplan check deploy.yaml --version sglang=1.0.1 --download
  eeplan check env.sh launch.sh --set TP=8 --set 1=prefill     values that a script takes from outside
  eeplan check node.sh --each NODE_RANK=0,1,2,3                one script that runs on every node
  eeplan check launch.sh --roles decode,prefill --json         where both sides say kv_both
"""

import argparse
import json
import re
import sys

import attrs

from eeexec._deployment import read_deployment
from eeexec.cli import _flags
from eeplan import PlanError, deployment
from eeplan.deployment._read import NPUS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a script, a YAML file or a Markdown page; - is standard input")
    _flags.add_model(parser, required=False)
    add("--set", action="append", default=[], metavar="[FILE:]NAME=VALUE", help="a variable's value; may be repeated")
    add("--each", action="append", default=[], metavar="NAME=A,B", help="read the scripts once for each value")
    add("--version", action="append", default=[], metavar="FRAMEWORK=RELEASE", help="the release that you run")
    add("--roles", metavar="SIDE,...", help="prefill or decode for each launch, in order")
    add("--device", choices=NPUS, help="the NPU; it also says that vLLM means vllm-ascend")
    add("--memory-gib", type=_flags.gib, metavar="GIB", help="a device's memory, to check that the weights fit")
    add("--tokens", type=_flags.tokens, default=4096, help="the length of the prompt to cost (default: 4096)")
    add("--link-gbps", type=float, default=200, metavar="GBIT", help="each rank's link, in Gbit/s (default: 200)")
    add("--json", action="store_true", help="print JSON instead of text")


def _pairs(flag: str, texts: list[str], example: str) -> dict[str, str]:
    pairs = {}
    for text in texts:
        if not (found := re.fullmatch(r"(?P<file>(?:[^=]+:)?)\$?(?P<name>[\w-]+)=(?P<value>.*)", text, re.DOTALL)):
            raise PlanError(f"{flag} {text!r} is not NAME=VALUE", f"write, for instance, {flag} {example}", field=flag)
        pairs[found["file"] + found["name"]] = found["value"]
    return pairs


def run(args: argparse.Namespace) -> int:
    each = _pairs("--each", args.each, "ROLE=prefill,decode")
    launched = read_deployment(
        args.files,
        variables=_pairs("--set", args.set, "TP=8"),
        each={name: values.split(",") for name, values in each.items()},
        roles=None if args.roles is None else args.roles.replace(",", " ").split(),
        device=args.device,
        versions=_pairs("--version", args.version, "sglang=1.0.1"),
        download=args.download and args.model is None,
    )
    report = deployment.check(
        launched, _flags.checkpoint(args), tokens=args.tokens, link_gbps=args.link_gbps, memory_gib=args.memory_gib
    )
    if args.json:
        costs = [attrs.asdict(cost) for cost in report.costs]
        print(json.dumps({"findings": report.records(), "servers": launched.records(), "costs": costs}, indent=2))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(str(report).encode(encoding, "replace").decode(encoding))
    return 0 if report.ok else 1
