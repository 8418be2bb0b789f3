"""Place experts for recorded loads, say what that gains and costs, and write a file that a framework loads.

The placement before is --previous, or else the one that the loads were recorded under. Without either it is eeplan's
own on --from-ranks ranks, or else the experts in order, as a server starts.

examples:
  eeplan place expert_distribution_recorder_*.pt --model deepseek-v3 --ranks 32 --slots-per-rank 9 \\
      --out placement.json --format sglang
  eeplan place monday.json tuesday.json --ranks 32 --slots-per-rank 9 --previous placement.json --max-moved 10%
  eeplan place loads.json --model deepseek-v3 --from-ranks 32 --ranks 48 --slots-per-rank 9 --link-gbps 400
  eeplan place loads.json --ranks 32 --slots-per-rank 16 --nodes 4 --survive node
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eeexec import expert_files
from eeexec.cli import _flags, _plot
from eeplan import PlanError, experts, weights
from eeplan._values import MAX_RANKS, Ints, whole
from eeplan.experts._documents import on_ranks
from eeplan.experts._layers import Layers, in_order
from eeplan.experts._place import check_size
from eeplan.experts._placement import read_nodes
from eeplan.experts._recordings import Recording
from eeplan.experts._serving import parse_share
from eeplan.experts._slots import Floats
from eeplan.experts._survival import LOSSES
from eeplan.views import Record, Table
from eeplan.views._text import plural


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("loads", nargs="+", type=Path, help="what SGLang, vLLM or vllm-ascend recorded; all files form one window")
    add("--ranks", required=True, type=int, help="the expert-parallel size to place for")
    add("--slots-per-rank", required=True, type=int, metavar="SLOTS", help="experts on a rank, redundant ones included")
    add("--previous", type=Path, metavar="FILE", help="the placement that serves now, in any --format")
    add("--from-ranks", type=int, metavar="RANKS", help="the ranks that serve now")
    add("--nodes", type=int, help="how many equal nodes hold --ranks")
    add("--groups", type=int, default=1, help="keep each of the model's so many expert groups on one node")
    add("--survive", choices=LOSSES, help="keep a copy of every expert through the loss of any one")
    add("--max-moved", metavar="SHARE", help="the most slots that may move, such as 30%% or 0.3")
    add("--balance", type=float, default=1.02, help="stop at this load of the hottest rank over the mean (1.02)")
    _flags.add_model(parser, required=False)
    add("--link-gbps", type=float, default=200, metavar="GBIT", help="each rank's link, in Gbit/s (default: 200)")
    add("--out", type=Path, metavar="FILE", help="write the new placement")
    add("--format", help=f"of --out: {', '.join(expert_files.FORMATS)} (default: eeplan)")
    add("--plot", type=Path, metavar="FILE", help="save a picture of the moves as .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> int:
    form = _format(args)
    max_moved = None if args.max_moved is None else parse_share("--max-moved", args.max_moved)
    checkpoint = _flags.checkpoint(args)
    count = None if checkpoint is None else _count_experts(checkpoint)
    previous = None
    if args.previous:
        previous = expert_files.read_placement(args.previous, ranks=args.from_ranks, slots_per_rank=args.slots_per_rank)
    recording = expert_files.read_recordings(tuple(args.loads), count or (previous.experts if previous else None))
    if previous is None and recording.slots is not None:
        previous = _recorded(recording.slots, args)

    layers = _layers(checkpoint, recording, form)
    loads = recording.loads[:, layers.rows("loads", recording.loads.shape[1])]
    if previous is None:
        previous = _assumed(loads, args)
    old = _on_nodes(layers.without_dense(previous) if checkpoint else previous, args)
    _check_model(old, loads, count)
    loads = old.expert_loads(loads)

    survive = args.survive or previous.survive
    new = _place(loads, args.ranks, args, previous=old, max_moved=max_moved, survive=survive)
    plan = experts.plan_moves(old, new)
    report = _report(plan, loads, checkpoint, args.link_gbps)
    if args.plot:
        _plot.save(plan, args.plot)
    if args.out:
        expert_files.write_placement(layers.with_dense(new, previous) if form == "sglang" else new, args.out, form)
    for note in _notes(plan, loads, args):
        print(f"eeplan place: {note}", file=sys.stderr)
    print(json.dumps(report) if args.json else _text(report))
    return 0


def _format(args: argparse.Namespace) -> str:
    if args.format and not args.out:
        raise PlanError(f"--format {args.format} has no file to write", "add --out FILE", field="--out")
    form = args.format or "eeplan"
    if args.out:
        expert_files.check_output(args.out, form)
    return form


def _count_experts(checkpoint: weights.Checkpoint) -> int:
    if not (count := checkpoint.model().experts):
        raise PlanError("--model has no routed experts", "name the model that the loads are of", field="--model")
    return count


def _layers(checkpoint: weights.Checkpoint | None, recording: Recording, form: str) -> Layers:
    """Without a model, every row counts. That will not do for a framework that may count its rows otherwise."""
    if checkpoint is not None:
        return Layers(checkpoint.model().layers, weights.expert_layers(checkpoint))
    may_be_dense = not recording.loads.any(axis=(0, 2)).all()
    needs_more_rows = form == "sglang" and recording.lacks_dense_layers
    needs_fewer_rows = form.startswith("vllm-ascend") and may_be_dense
    if needs_more_rows or needs_fewer_rows:
        raise PlanError(f"--format {form} must know which layers are dense", "add --model", field="--model")
    rows = recording.loads.shape[1]
    return Layers(rows, tuple(range(rows)))


def _recorded(slots: Ints, args: argparse.Namespace) -> experts.Placement:
    try:
        return on_ranks(slots, expert_files.count_ranks(slots, args.from_ranks, args.slots_per_rank))
    except PlanError as error:
        raise PlanError(
            f"the loads' own placement: {error.cause}", "correct --from-ranks", field="--from-ranks"
        ) from None


def _assumed(loads: Floats, args: argparse.Namespace) -> experts.Placement:
    _, layers, count = loads.shape
    if args.from_ranks is not None:
        try:
            return _place(loads, args.from_ranks, args, survive=args.survive)
        except PlanError as error:
            raise error.within("--from-ranks") from None
    return in_order(count, layers, *check_size(count, args.ranks, args.slots_per_rank))


def _nodes(ranks: int, args: argparse.Namespace) -> list[int] | None:
    """The node of each of so many ranks, on nodes of the size that `--nodes` implies."""
    if args.nodes is None:
        return None
    size = read_nodes(args.nodes, whole("ranks", args.ranks, 1, MAX_RANKS)).count(0)
    return [rank // size for rank in range(whole("ranks", ranks, 1, MAX_RANKS))]


def _on_nodes(placement: experts.Placement, args: argparse.Namespace) -> experts.Placement:
    return experts.Placement(placement.slots, _nodes(placement.ranks, args) or placement.nodes)


def _check_model(old: experts.Placement, loads: Floats, count: int | None) -> None:
    if old.layers != loads.shape[1]:
        raise PlanError(
            f"the loads have {loads.shape[1]} layers, and --previous {old.layers}",
            "add --model, which tells the dense layers",
            field="--model",
        )
    if count not in (None, old.experts):
        raise PlanError(
            f"the files have {old.experts} experts a layer, and --model {count}",
            "if the loads are by slot, give their placement as --previous",
            field="--previous",
        )


def _place(loads: Floats, ranks: int, args: argparse.Namespace, **more: Any) -> experts.Placement:
    nodes = _nodes(ranks, args)
    return experts.place(
        loads, ranks, args.slots_per_rank, nodes=nodes, groups=args.groups, balance=args.balance, **more
    )


def _notes(plan: experts.MovePlan, loads: Floats, args: argparse.Namespace) -> Iterator[str]:
    if not loads.any():
        yield "the loads are all 0, so only what must move does"
    loss = _survived(plan.old)
    if args.previous and not args.survive and not plan.new.survives(loss):
        yield f"--previous survives the loss of a {loss}, and this does not; to keep that, add --survive {loss}"


def _survived(placement: experts.Placement) -> str:
    return next(loss for loss in LOSSES if placement.survives(loss))


def _side(placement: experts.Placement, loads: Floats) -> Record:
    by_layer = placement.balance_by_layer(loads)
    busy = by_layer[loads.any(axis=(0, 2))]
    return {
        "ranks": placement.ranks,
        "slots_per_rank": placement.slots_per_rank,
        "balance": float(busy.mean()) if busy.size else 1.0,
        "worst_layer": float(by_layer.max()),
        "survives": _survived(placement),
    }


def _report(
    plan: experts.MovePlan, loads: Floats, checkpoint: weights.Checkpoint | None, link_gbps: float
) -> dict[str, Any]:
    size = 0 if checkpoint is None else weights.expert_bytes(checkpoint)
    seconds = plan.seconds(size, link_gbps)
    return {
        **dict(zip(("samples", "layers", "experts"), loads.shape, strict=True)),
        "before": _side(plan.old, loads),
        "after": _side(plan.new, loads),
        "slots": plan.new.slots.size,
        "moved": plan.moved,
        "gib": plan.moved * size / 2**30 if size else None,
        "seconds": seconds if size else None,
        "link_gbps": link_gbps,
    }


def _text(report: dict[str, Any]) -> str:
    title = f"{plural(report['layers'], 'layer')} x {report['experts']} experts, {plural(report['samples'], 'sample')}"
    rows = [
        {
            "": when,
            "ranks": side["ranks"],
            "slots a rank": side["slots_per_rank"],
            "balance": f"{side['balance']:.3f}",
            "worst layer": f"{side['worst_layer']:.3f}",
            "survives": side["survives"],
        }
        for when, side in (("before", report["before"]), ("after", report["after"]))
    ]
    moved = f"{report['moved']:,} of {report['slots']:,} slots move ({report['moved'] / report['slots']:.1%})"
    if report["gib"] is None:
        cost = "add --model for GiB and seconds"
    else:
        cost = (
            f"{report['gib']:,.1f} GiB, in at least {report['seconds']:.2f} s at {report['link_gbps']:g} Gbit/s a rank"
        )
    return f"{Table.of(rows, title)}\n{moved}: {cost}"
