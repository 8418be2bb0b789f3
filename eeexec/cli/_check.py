"""Find the mistakes in vLLM, vllm-ascend and SGLang launch scripts, and report what a KV transfer will cost.

Pass one script that launches both sides, or one for each. They are parsed, never run, and may hold 256 KiB in
all. The exit status is 1 if a finding is an error.

examples:
  eeplan check launch.sh --model deepseek-v3
  eeplan check prefill.sh decode.sh --model ./config.json --tokens 32000 --link-gbps 400
  eeplan check env.sh launch.sh --set TP=8 --set 1=prefill     values that a script takes from outside
  eeplan check launch.sh --roles decode,prefill --json         where both sides say kv_both
"""

import argparse
import codecs
import json
import os
import sys

import attrs

from eeexec._files import load_model
from eeplan import PlanError, deployment
from eeplan.deployment._read import MAX_TEXT, NPUS

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a launch script, or - for standard input")
    add("--model", help="a config.json, its folder, or a preset (default: the preset that the scripts name)")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="a variable's value; may be repeated")
    add("--roles", metavar="SIDE,...", help="prefill or decode for each launch, in order")
    add("--device", choices=NPUS, help="the NPU; it also says that vLLM means vllm-ascend")
    add("--tokens", type=int, default=4096, help="the length of the prompt to cost (default: 4096)")
    add("--link-gbps", type=float, default=200, metavar="GBIT", help="each rank's link, in Gbit/s (default: 200)")
    add("--json", action="store_true", help="print JSON instead of text")


def _text(name: str) -> str:
    """Bytes that are not UTF-8, as in a comment saved in a local encoding, are replaced."""
    try:
        with open(0 if name == "-" else os.path.expanduser(name), "rb", closefd=name != "-") as file:
            data = file.read(MAX_TEXT + 1)
    except OSError as error:
        raise PlanError(f"cannot read {name} ({error.strerror})", "pass a launch script") from None
    if len(data) > MAX_TEXT:
        raise PlanError(f"{name} is past the limit of {MAX_TEXT // 1024} KiB", "pass only the launch commands")
    return data.decode(next((codec for mark, codec in _MARKS.items() if data.startswith(mark)), "utf-8"), "replace")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.removeprefix("$").partition("=")
    if not equals or not name.replace("_", "x").isalnum():
        raise PlanError(f"--set {text!r} is not NAME=VALUE", "write, for instance, --set TP=8", field="--set")
    return name, value


def run(args: argparse.Namespace) -> int:
    launched = deployment.read_scripts(
        {name: _text(name) for name in dict.fromkeys(args.files)},
        variables=dict(map(_variable, args.set)),
        roles=None if args.roles is None else args.roles.replace(",", " ").split(),
        device=args.device,
    )
    model = None if args.model is None else load_model(args.model, dtype=launched.cache_dtype)
    report = deployment.check(launched, model, tokens=args.tokens, link_gbps=args.link_gbps)
    if args.json:
        costs = [attrs.asdict(cost) for cost in report.costs]
        print(json.dumps({"findings": report.records(), "servers": launched.records(), "costs": costs}, indent=2))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(str(report).encode(encoding, "replace").decode(encoding))
    return 0 if report.ok else 1
