"""The `eeplan` command.

Each command is the module `_NAME` with a docstring (its help, examples included), `add_arguments(parser)`
and `run(args) -> exit status`. Only the one asked for is imported, so planning never waits for torch.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from eeexec.errors import ExecError
from eeplan import PlanError, __version__

__all__ = ["main"]

_COMMANDS = {
    "fit": "say which layouts hold a model on so many devices, and how much cache each leaves",
    "transfer": "show who sends what to whom in a KV transfer",
    "rehearse": "run a KV transfer on real processes and verify every byte",
    "place": "place experts for recorded loads, and say what moving them costs",
    "explore": "search every interleaving of a resize or a KV exchange for hangs and wrong results",
    "check": "find the mistakes in prefill and decode launch scripts",
    "doctor": "say which frameworks, engines and devices are here, and which parts fit them",
}

_EXAMPLES = """examples:
  eeplan fit --model deepseek-v3 --devices 64 --memory-gib 80
  eeplan transfer --model deepseek-v3 --prefill tp=8,dcp=2 --decode tp=4 --tokens 5000
  eeplan check prefill.sh decode.sh --model config.json

exit status: 0 fine, 1 an error finding or a failed run, 2 bad input"""


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="eeplan",
        description="Plan, check and rehearse MoE serving.",
        epilog=_EXAMPLES,
        formatter_class=raw,
    )
    parser.add_argument("--version", action="version", version=f"eeplan {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=raw, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"{__name__}._{name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser(words[0] if words else None).parse_args(words)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except (PlanError, ExecError) as error:
        print(f"eeplan {args.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, PlanError) else 1
    except BrokenPipeError:  # `eeplan ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    return status
