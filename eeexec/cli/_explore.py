"""Search every interleaving of a resize or of a KV exchange, with faults injected at every point.

It runs the state machines that production runs. Of a resize it proves that none deadlocks, that no two live ranks
serve in different groups, that collectives come in the same order everywhere, and that every run ends. Of an
exchange it proves that every handle ends, that success means every cell landed, that a late write stays in its
quarantine, that uses of a name stand alone, that no staging leaks, and that a stalled peer starves no other.
A violation prints a shortest run that shows it, and the exit status is 1.

examples:
  eeplan explore --from 2 --to 4                    one fault anywhere
  eeplan explore --from 2 --to 3 2                  back-to-back resizes
  eeplan explore --from 2 --to 3 --faults 0 --trace how a resize goes when nothing fails
  eeplan explore --from 2 --to 3 --replace          a lost store or coordinator is replaced
  eeplan explore --from 2 --to 3 --own-groups --vote-every 3     engines like vLLM's
  eeplan explore --kv packs --faults 2              one KV request, copied in each way
  eeplan explore --kv fan-out --copy write          two decode instances that share a sender's staging
"""

import argparse
import json

import attrs

from eeplan import PlanError, elastic
from eeplan.kv import exchange
from eeplan.views import Table

_RESIZE_OPTIONS = {  # With their defaults.
    "minimum": 1,
    "warm_in_pause": False,
    "move_in_pause": False,
    "hold": False,
    "replace": False,
    "sleep": False,
    "own_groups": False,
    "vote_every": 1,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--from", dest="start", type=int, metavar="SIZE", help="the first size, 1 to 4")
    add("--to", type=int, nargs="+", metavar="SIZE", help="each size asked for, in order")
    add("--kv", choices=[*exchange.SCENARIOS, "all"], help="search this case of the KV exchange, not a resize")
    add("--copy", choices=exchange.COPIES, help="with --kv, how bytes move (default: each way in turn)")
    add("--faults", type=int, default=1, help="the most faults in one run (default: 1)")
    add("--minimum", type=int, default=1, help="the fewest engines that hold every expert (default: 1)")
    add("--warm-in-pause", action="store_true", help="warm the new group inside the pause")
    add("--move-in-pause", action="store_true", help="finish moving weights inside the pause")
    add("--hold", action="store_true", help="hold each resize until the operator commits it")
    add("--replace", action="store_true", help="replace a store or a coordinator that dies")
    add("--sleep", action="store_true", help="let the engines sleep once")
    add("--own-groups", action="store_true", help="engines like vLLM's: groups in their workers, and no regroup")
    add("--vote-every", type=int, default=1, metavar="STEPS", help="the steps from one vote to the next (default: 1)")
    add("--max-states", type=int, default=3_000_000, help="give up past this many (default: 3000000)")
    add("--trace", action="store_true", help="also show a shortest run without a fault")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    if args.kv is None:
        if args.start is None or args.to is None or args.copy:
            raise PlanError("give --from and --to for a resize, or --kv and perhaps --copy for a KV exchange")
        return _resize(args)
    for name, default in {"start": None, "to": None, **_RESIZE_OPTIONS}.items():
        if getattr(args, name) != default:
            flag = "--from" if name == "start" else f"--{name.replace('_', '-')}"
            raise PlanError(f"{flag} belongs to a resize", "leave it out with --kv", field=flag)
    return _exchange(args)


def _exchange(args: argparse.Namespace) -> int:
    searches = []
    for scenario in exchange.SCENARIOS if args.kv == "all" else [args.kv]:
        for copy in [args.copy] if args.copy else exchange.COPIES:
            found = exchange.explore(scenario, copy, faults=args.faults, max_states=args.max_states)
            searches.append(found)
            if not args.json:
                print(found, flush=True)
            if args.trace and not args.json and not found.violations:
                print(Table.of(found.records(), "A shortest run without a fault", limit=None), end="\n\n")
    if args.json:
        print(json.dumps([_summary(found, trace=args.trace) for found in searches], indent=2))
    return 1 if any(found.violations for found in searches) else 0


def _summary(found: exchange.ExchangeExploration, *, trace: bool) -> dict[str, object]:
    summary = attrs.asdict(found, filter=attrs.filters.exclude("violations", "example"))
    summary["violations"] = [{"kind": it.kind, "message": it.message, "trace": it.records()} for it in found.violations]
    if trace and not found.violations:
        summary["example"] = found.records()
    return summary


def _resize(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in _RESIZE_OPTIONS}
    found = elastic.explore((args.start, *args.to), faults=args.faults, max_states=args.max_states, **options)
    if args.json:
        violations = [{"kind": it.kind, "message": it.message, "trace": it.trace.records()} for it in found.violations]
        summary = attrs.asdict(found, filter=attrs.filters.exclude("violations", "example"))
        example = {"example": found.example.records()} if args.trace else {}
        print(json.dumps({**summary, "violations": violations, **example}, indent=2))
    else:
        print(f"{found}\n\n{found.example}" if args.trace else found)
    return 1 if found.violations else 0
