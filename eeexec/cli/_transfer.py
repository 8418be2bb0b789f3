"""Show who sends what to whom when one request's KV cache moves from prefill to decode.

examples:
  eeplan transfer --model deepseek-v3 --prefill tp=8,dcp=2 --decode tp=4 --tokens 5000
  eeplan transfer --model ./config.json --prefill tp=4,pp=2,layer_split=48,46 --decode tp=2 --tokens 8000 --json
  eeplan transfer --model qwen3-235b-a22b --prefill tp=8,pcp=2 --decode tp=4 --tokens 32000 --plot plan.png
"""

import argparse
import json
from pathlib import Path

from eeexec.cli import _flags, _plot
from eeplan.views import Table
from eeplan.views._shown import headline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_arguments(parser)
    parser.add_argument("--all", action="store_true", help="list every leg, not just the first 64")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a picture as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    routes, tokens = _flags.read(args)
    table = range(tokens.stop)  # Who sends how much does not depend on the block ids.
    transfer = routes.bind(tokens, table, table, request_key=args.request_key)
    if args.plot:
        _plot.save(transfer, args.plot)
    legs = transfer.records()
    if args.json:
        ranks = {"prefill_ranks": routes.prefill.ranks, "decode_ranks": routes.decode.ranks}
        sizes = {"tokens": len(tokens), "total_bytes": transfer.total_bytes}
        print(json.dumps({"model": routes.model.name, **ranks, **sizes, "legs": legs}))
    else:
        print(Table.of(legs, headline(transfer), None if args.all else 64))
    return 0
