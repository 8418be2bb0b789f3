"""Say which layouts hold a model on so many devices: a rank's weights, the KV tokens left, and the connectors.

It says nothing of throughput. The exit status is 1 if nothing fits.

examples:
  eeplan fit --model deepseek-v3 --devices 64 --memory-gib 80
  eeplan fit --model Qwen/Qwen3-235B-A22B-FP8 --download --devices 16 --memory-gib 80 --tokens 128K --dtype fp8
  eeplan fit --model /models/GLM-5-w8a8 --devices 32 --memory-gib 64 --framework vllm-ascend --pp 1 --json
  eeplan fit --model ./config.json --checkpoint-gib 1450 --devices 16 --memory-gib 180    a family that is not counted
"""

import argparse
import json
from pathlib import Path
from typing import Any

import attrs

from eeexec._files import find_checkpoint
from eeexec.cli import _flags, _plot
from eeplan.fit import Candidate, Fit, plan_fit
from eeplan.fit._candidate import GIB
from eeplan.fit._plan import SHOWN
from eeplan.layout import CONVENTIONS
from eeplan.weights._formats import PRECISIONS

_SIZES = ("tp", "pp", "dp", "ep", "pcp", "dcp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _flags.add_model(parser)
    add("--devices", required=True, type=int, metavar="N", help="the devices of one instance: prefill's or decode's")
    add("--memory-gib", required=True, type=_flags.gib, metavar="GIB", help="each device's memory")
    add("--framework", choices=CONVENTIONS, default="vllm", help="whose rules apply (default: vllm)")
    add("--tokens", type=_flags.tokens, default=4096, help="the length of a request, such as 32k (default: 4096)")
    add("--dtype", help="the cache's type where it is not the config's, such as fp8")
    add(
        "--precision",
        choices=PRECISIONS,
        metavar="NAME",
        help=f"the weights', if not the config's: {', '.join(PRECISIONS)}",
    )
    add("--checkpoint-gib", type=_flags.gib, metavar="GIB", help="the size of the weight files")
    add("--utilization", type=float, default=0.9, metavar="SHARE", help="for weights and cache (default: 0.9)")
    add("--draft", action="store_true", help="count the draft layers' weights and cache too")
    add("--redundant", type=int, default=0, metavar="N", help="redundant experts in each layer")
    for name in _SIZES:
        add(f"--{name}", type=int, metavar="N", help=f"only the layouts with this {name}")
    add("--all", action="store_true", help=f"list every layout, not just the first {SHOWN}")
    add("--plot", type=Path, metavar="FILE", help="save a picture as .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON instead of text")


def _json(fit: Fit) -> dict[str, Any]:
    def row(candidate: Candidate) -> dict[str, Any]:
        return {**candidate._record(), "prefill": candidate.prefill, "decode": candidate.decode}

    values = attrs.asdict(fit, recurse=False)
    values = {"model": values.pop("name"), **values}
    return values | {"layouts": list(map(row, fit.layouts)), "too_large": list(map(row, fit.too_large))}


def run(args: argparse.Namespace) -> int:
    checkpoint = find_checkpoint(args.model, download=args.download)  # The plan's notes have its guess.
    if args.checkpoint_gib:
        checkpoint = attrs.evolve(checkpoint, nbytes=round(args.checkpoint_gib * GIB))
    if args.precision:
        checkpoint = attrs.evolve(checkpoint, precision=args.precision)
    fit = plan_fit(
        checkpoint,
        devices=args.devices,
        memory_gib=args.memory_gib,
        framework=args.framework,
        tokens=args.tokens,
        dtype=args.dtype,
        utilization=args.utilization,
        draft=args.draft,
        redundant=args.redundant,
        **{name: getattr(args, name) for name in _SIZES},
    )
    if args.plot:
        _plot.save(fit, args.plot)
    if args.json:
        print(json.dumps(_json(fit)))
    else:
        table = fit._table(None if args.all else SHOWN)
        print(table)
        if table.hidden:
            print("List them with --all, or choose among them with --tp, --pp, --dp, --ep, --pcp and --dcp.")
    return 0 if fit.ok else 1
