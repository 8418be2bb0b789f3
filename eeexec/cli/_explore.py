"""Search every interleaving of a resize, with crashes and timeouts injected at every point.

It runs the state machines that production runs, and proves that none deadlocks, that no two live ranks serve
in different groups, that collectives come in the same order everywhere, and that every run ends.
A violation prints a shortest run that shows it, and the exit status is 1.

examples:
  eeplan explore --from 2 --to 4                    one fault anywhere
  eeplan explore --from 2 --to 3 2                  back-to-back resizes
  eeplan explore --from 2 --to 3 --faults 0 --trace how a resize goes when nothing fails
"""

import argparse
import json

import attrs

from eeplan import elastic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--from", dest="start", type=int, required=True, metavar="SIZE", help="the first size, 1 to 4")
    add("--to", type=int, nargs="+", required=True, metavar="SIZE", help="each size asked for, in order")
    add("--faults", type=int, default=1, help="the most faults in one run (default: 1)")
    add("--minimum", type=int, default=1, help="the fewest engines that hold every expert (default: 1)")
    add("--warm-in-pause", action="store_true", help="warm the new group inside the pause")
    add("--move-in-pause", action="store_true", help="finish moving weights inside the pause")
    add("--max-states", type=int, default=3_000_000, help="give up past this many (default: 3000000)")
    add("--trace", action="store_true", help="also show a shortest run without a fault")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    found = elastic.explore(
        (args.start, *args.to),
        faults=args.faults,
        minimum=args.minimum,
        warm_in_pause=args.warm_in_pause,
        move_in_pause=args.move_in_pause,
        max_states=args.max_states,
    )
    if args.json:
        violations = [{"kind": it.kind, "message": it.message, "trace": it.trace.records()} for it in found.violations]
        summary = attrs.asdict(found, filter=attrs.filters.exclude("violations", "example"))
        example = {"example": found.example.records()} if args.trace else {}
        print(json.dumps({**summary, "violations": violations, **example}, indent=2))
    else:
        print(found, *([found.example] if args.trace else []), sep="\n\n")
    return 1 if found.violations else 0
