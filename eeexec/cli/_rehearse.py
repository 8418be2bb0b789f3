"""Run a KV transfer on real processes, verify every byte of decode's cache, and report the bandwidth.

It starts one local process for each rank. Under torchrun it uses the ranks that it is given: prefill's
first, then decode's.

examples:
  eeplan rehearse --model deepseek-v3 --prefill tp=2,dcp=2 --decode pp=2 --tokens 1000
  torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint HOST:29400 -m eeexec.cli \\
      rehearse --model qwen3-235b-a22b --prefill tp=8 --decode tp=4,pp=2 --tokens 32000 --device cuda
"""

import argparse
import importlib.util
import json

from eeexec.cli import _flags
from eeexec.cli._output import libraries_on_stderr
from eeplan import PlanError
from eeplan._values import seconds
from eeplan.views import format_bytes
from eeplan.views._shown import headline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_arguments(parser)
    parser.add_argument("--transport", choices=("torch", "mooncake", "nixl"), default="torch")
    parser.add_argument("--device", choices=("cpu", "cuda", "npu"), default="cpu")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for each phase (default 300)")


def run(args: argparse.Namespace) -> int:
    routes, tokens = _flags.read(args)
    if seconds("--timeout", args.timeout) > 86_400:
        raise PlanError(f"--timeout={args.timeout:g} is more than a day", "use 86400 or less", field="--timeout")
    if importlib.util.find_spec("torch") is None:
        raise PlanError("rehearsing needs torch", "install eeplan with its exec extra, or: pip install 'torch>=2.10'")
    from eeexec.cli._rehearsal import Rehearsal

    rehearsal = Rehearsal(
        routes, tokens, request_key=args.request_key, transport=args.transport, device=args.device, timeout=args.timeout
    )
    with libraries_on_stderr():
        result = rehearsal.run()
    if result.speaks and args.json:
        rate = {"seconds": result.seconds, "bytes_per_second": result.total_bytes / result.seconds}
        verdict = {"verified": not result.faults, "faults": result.faults}
        print(json.dumps({"transport": args.transport, "total_bytes": result.total_bytes, **rate, **verdict}))
    elif result.speaks:
        print(headline(routes))
        print(
            f"moved {format_bytes(result.total_bytes)} over {args.transport} in {result.seconds:.3f} s: "
            f"{result.total_bytes / result.seconds / 1e9:.2f} GB/s"
        )
        print("\n".join(result.faults) or f"verified every byte on {routes.decode.ranks} decode ranks")
    return 1 if result.faults else 0
