"""Pictures say what their plans say, and stay legible."""

import functools
import itertools
from collections import Counter
from unittest import mock

import attrs
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from eeplan import CacheGroup, Layout, Model, Part, PlanError, elastic, experts, kv, sleep, step, testing
from eeplan._pictures.resize import TASK_NAMES
from eeplan.elastic._trace import Entry
from eeplan.elastic._world import plan_regroup
from eeplan.elastic.protocol import Task
from eeplan.views import _page, format_bytes
from eeplan.views._panels import Grid

LOADS = np.random.default_rng(0).lognormal(0, 0.7, (3, 16))
OLD = experts.place(LOADS, 4, 6)
AFTER_A_DEATH = experts.plan_moves(OLD, experts.place(LOADS, 3, 6, previous=OLD, dead=[1]), dead=[1])
A3 = step.Config(device="a3", tp=8, dp=4, experts=256, top_k=8)
world = functools.partial(elastic.World.of, experts=256, slots_per_rank=9)


def transfer(model, prefill, decode, tokens=range(5000), **options):
    routes = kv.plan_routes(Model.preset(model), Layout(**prefill), Layout(**decode))
    return routes.bind(tokens, range(9999), range(9999), **options)


def rows_of(plan, *arguments):
    """What the plan hands to matplotlib."""
    with mock.patch.object(_page, "draw", lambda _, rows: rows):
        return plan.figure(*arguments)


def grids(rows):
    return [panel for row in rows for panel in row.panels if isinstance(panel, Grid)]


def drawn_texts(figure):
    """Each text that reaches the page, with its box."""
    found, draw = [], Text.draw

    def note(text, renderer):
        if text.get_visible() and text.get_text():
            found.append((text.get_text(), text.get_window_extent(renderer)))
        draw(text, renderer)

    with mock.patch.object(Text, "draw", note):
        FigureCanvasAgg(figure).draw()
    return found


def flaws(figure, texts):
    outside = [text for text, box in texts if not all(figure.bbox.contains(*corner) for corner in box.corners())]
    pairs = itertools.combinations(texts, 2)
    return outside + [(a, b) for (a, one), (b, two) in pairs if one.padded(-1).overlaps(two.padded(-1))]


GALLERY = {
    "one rank": (lambda: transfer("smollm2-135m", {}, {}, range(1)), "Token 0 goes from prefill rank 0 (block 0,"),
    "no tokens": (lambda: transfer("kimi-k2", {"tp": 2}, {}, range(7, 7)), "nothing moves"),
    "256 ranks": (
        lambda: transfer("deepseek-v3", {"tp": 16, "pp": 4, "pcp": 4, "dcp": 4}, {"tp": 32, "pp": 8, "dcp": 8}),
        "decode rank",
    ),
    "window": (lambda: transfer("gpt-oss-120b", {"tp": 8}, {"tp": 2}, range(1024, 5000)), "a window of 128 tokens"),
    "state": (
        lambda: transfer("qwen3-next-80b-a3b", {"tp": 4, "dcp": 2}, {"tp": 2}, range(64), request=range(99)),
        "the state moves with the last chunk",
    ),
    "indexer": (lambda: transfer("glm-5.2", {"tp": 8, "dcp": 2}, {"tp": 4}).routes, "indexer: 21 layers"),
    "regions": (lambda: kv.plan_regions([kv.Extent(n, n << 40, 2**26) for n in range(256)]), "0xe00000000000"),
    "no regions": (lambda: kv.plan_regions([]), "none"),
    "collectives": (lambda: step.comm_ranges(A3), "ALLTOALL, 257 to 8,192 tokens"),
    "dense": (lambda: step.comm_ranges(step.Config(max_batched_tokens=1)), "no collective"),
    "placement": (lambda: OLD.figure(LOADS, layer=2), "in layer 2"),
    "one idle expert": (lambda: experts.place([[0]], 1, 1).figure([[0]]), "hottest rank at 1.00"),
    "moves": (lambda: AFTER_A_DEATH.figure(LOADS), "from the checkpoint"),
    "no moves": (lambda: experts.plan_moves(OLD, OLD), "nothing moves"),
    "resize": (lambda: elastic.plan_resize(world(32), 256), "joining 32-255"),
    "nobody survives": (lambda: plan_regroup(world(32), [3], 1), "none"),
    "run": (lambda: elastic.explore((2, 4), faults=0), "capture graphs: finished"),
    "long real run": (
        lambda: elastic.Trace("run", tuple(Entry(n, "member 0", "finished", "ready", "", 1e9 + n) for n in range(999))),
        "998.000 s",
    ),
    "empty run": (lambda: elastic.Trace("", ()), "none"),
    "table": (lambda: sleep.plan_sleep(sleep.Worker(groups=("tp",))), "DestroyGroup"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", GALLERY)
def test_no_label_overlaps_another_or_leaves_the_page(name):
    make, expected = GALLERY[name]
    figure = made if hasattr(made := make(), "savefig") else made.figure()
    texts = drawn_texts(figure)
    assert any(expected in text for text, _ in texts)
    assert not flaws(figure, texts)


def test_a_crowded_page_is_noticed():
    figure = step.comm_ranges(A3).figure()
    figure.set_figwidth(3)
    assert flaws(figure, drawn_texts(figure))


@given(testing.requests(), st.data())
def test_a_transfer_is_drawn_as_its_legs(request, data):
    plan, routes = request.bind(), request.routes
    token = data.draw(st.sampled_from(plan.tokens)) if plan.tokens else None
    rows = [row for row in rows_of(plan, token) if grids([row])]
    for row, (grid,) in ((row, grids([row])) for row in rows):
        group = routes.model.group(row.heading.partition(":")[0])
        legs = [leg for rank in range(routes.prefill.ranks) for leg in plan.sends(rank) if leg.group == group.name]
        assert grid.cells == {(leg.src, leg.dst): leg.total_bytes for leg in legs}
        held = {(span.lane, n) for span in row.panels[0].spans for n in range(span.start, span.stop)}
        assert held >= {(leg.src, layer) for leg in legs for layer in leg.layers}
        if token is not None and group.kind != "state":
            one = attrs.evolve(request, tokens=range(token, token + 1)).bind()
            legs = [leg for rank in range(routes.prefill.ranks) for leg in one.sends(rank) if leg.group == group.name]
            carriers = {(leg.src, leg.dst) for leg in legs}
            assert set(grid.marked) == (set() if carriers == set(grid.cells) else carriers)
            size = routes.decode.shards(routes.model)[group.name][0].share.block_size
            for block, offset in (divmod(leg.dst_slots[0], size) for leg in legs):
                assert row.notes[0].endswith(f"(block {block}, offset {offset}).")
    assert sum(sum(grid.cells.values()) for grid in grids(rows)) == plan.total_bytes


@given(testing.requests(), st.data())
def test_the_legs_of_a_token_are_those_of_a_transfer_of_that_token(request, data):
    plan = request.bind()
    assume(plan.tokens)
    token = data.draw(st.sampled_from(plan.tokens))
    alone = attrs.evolve(request, tokens=range(token, token + 1)).bind()
    by_token = {group.name for group in plan.routes.model.groups if not group.is_private and group.tokens_per_cell == 1}
    expected = [leg for rank in range(plan.routes.prefill.ranks) for leg in alone.sends(rank) if leg.group in by_token]
    legs = plan.legs_of(token)
    assert [leg for leg in legs if leg.group in by_token] == expected
    for leg in legs:
        (whole,) = [each for each in plan.sends(leg.src) if (each.dst, each.group) == (leg.dst, leg.group)]
        offsets = leg.src_slots[0] - whole.src_slots
        in_its_run = (offsets >= 0) & (offsets < whole.lengths) & (whole.dst_slots + offsets == leg.dst_slots[0])
        assert (leg.tokens, in_its_run.sum()) == (1, 1)


def test_the_busiest_ranks_are_counted_over_all_groups():
    plan = transfer("qwen3-next-80b-a3b", {"tp": 4, "dcp": 2}, {"tp": 2}, range(4800 + 16))
    sent, received = sum(plan.receivers_of(0).values()), sum(plan.senders_to(0).values())
    with mock.patch.object(_page, "draw", lambda title, _: title):
        assert plan.figure().endswith(f"sender {format_bytes(sent)}; busiest receiver {format_bytes(received)}")


def test_groups_past_the_limit_are_counted():
    model = Model(9, [CacheGroup(f"g{n}", [n], 1, [Part("k", 1)]) for n in range(9)])
    assert rows_of(kv.plan_routes(model, Layout(), Layout()))[-1].heading == "Not drawn: 3 more cache groups"


def test_regions_are_to_scale_and_only_long_gaps_shrink():
    plan = kv.plan_regions([kv.Extent(1, 1000, 100), kv.Extent(2, 1150, 300), kv.Extent(3, 2**40, 200)])
    spans = [(span.start, span.stop, span.tone == "muted") for span in rows_of(plan)[0].panels[0].spans]
    assert spans == [(0, 100, False), (150, 450, False), (450, 550, True), (550, 750, False)]


def test_moves_and_loads_are_drawn_as_planned():
    rows = rows_of(AFTER_A_DEATH, LOADS)
    flow, before, _ = grids(rows)
    crossing = [move for move in AFTER_A_DEATH.moves if move.src != move.dst]
    assert flow.cells == Counter((move.src, move.dst) for move in crossing if move.src is not None)
    assert sum(span.stop - span.start for span in rows[0].panels[-1].spans) == len(crossing)
    assert max(before.cells.values()) == pytest.approx(OLD.balance(LOADS))


@pytest.mark.parametrize("warm_in_pause", [False, True])
def test_a_resize_shows_the_tasks_that_the_machine_runs(warm_in_pause):
    run = elastic.explore((1, 2), faults=0, warm_in_pause=warm_in_pause).example.records()
    resize = elastic.plan_resize(elastic.World.of(1, experts=1, slots_per_rank=1, warm_in_pause=warm_in_pause), 2)
    for member in (0, 1):
        effects = [(e, r["state"]) for r in run if r["actor"] == f"member {member}" for e in r["effects"].split(", ")]
        ran = [(TASK_NAMES[Task(e[4:])], state == "switching") for e, state in effects if e.startswith("run ")]
        spans = [span for span in rows_of(resize)[0].panels[0].spans if span.lane == member]
        assert [(span.text, span.tone == "accent") for span in spans if span.text not in ("", "ready")] == ran


def test_bad_options_are_refused():
    plan = transfer("smollm2-135m", {}, {}, range(16, 32))
    for draw, message in [
        (lambda: plan.figure(15), "use 16 to 31"),
        (lambda: plan.figure(16.0), "whole number"),
        (lambda: transfer("smollm2-135m", {}, {}, range(0)).figure(0), "leave it out"),
        (lambda: OLD.figure(layer=3), "use 2 or less"),
        (lambda: OLD.figure(LOADS.T), "shape"),
        (lambda: AFTER_A_DEATH.figure(-LOADS), "0 or more"),
    ]:
        with pytest.raises(PlanError, match=message):
            draw()
