"""`kv.check` catches each way in which a plan can be wrong."""

import attrs
import pytest

from eeplan import CacheGroup, Layout, Model, Part, PlanError, kv
from eeplan.kv import _transfer
from tests.kv.helpers import attention, bind

TRANSFER = bind(attention(2, layers=4), Layout(tp=4, pp=2, dcp=2), Layout(block_size=8), range(3, 70))
FIRST, *REST = TRANSFER.receives(0)


def changed(**fields):
    return [attrs.evolve(FIRST, **fields), *REST]


@pytest.mark.parametrize(
    ("legs", "message"),
    [
        (REST, "token 3 arrives 0 times"),
        ([FIRST, FIRST, *REST], "token 3 arrives 2 times"),
        (changed(layers=(0,)), "layer 1, head 0, token 3 arrives 0 times"),
        (changed(lengths=FIRST.lengths - 1), "arrives 0 times"),
        (changed(src=1), "prefill rank 1 does not hold token 3"),
        (changed(src=2), "heads that its sender does not hold"),
        (changed(layers=(0, 1, 2)), "its sender does not hold"),
        (changed(src=8), "a rank that does not exist"),
        (changed(src_slots=FIRST.src_slots + 1), "reads token 3 from the wrong slot"),
        (changed(dst_slots=FIRST.dst_slots - 1), "writes slot 1602, which holds no wanted token"),
        (changed(dst_slots=FIRST.dst_slots + 10**6), "holds no wanted token"),
        (changed(lengths=FIRST.lengths * 0), "empty or unpaired runs"),
        (changed(layers=(0, 0, 1)), "repeats a layer"),
        (changed(cell_bytes=1), "a cell size"),
    ],
)
def test_a_broken_plan_is_caught(legs, message):
    with pytest.raises(PlanError, match=message):
        kv.check(TRANSFER, legs)


def test_legs_may_come_in_any_order_and_any_cut():
    assert kv.check(TRANSFER, [*reversed(REST), *FIRST.split(48)]) is None


def test_a_fault_in_the_planner_itself_is_caught(monkeypatch):
    common = _transfer.common
    monkeypatch.setattr(_transfer, "common", lambda src, *rest: common(src._replace(turn=1 - src.turn), *rest))
    with pytest.raises(PlanError, match="does not hold token"):
        kv.check(TRANSFER)


def test_sides_that_disagree_are_caught(monkeypatch):
    monkeypatch.setattr(kv.Transfer, "receives", lambda self, rank: REST)
    with pytest.raises(PlanError, match="not the legs that decode waits for"):
        kv.check(TRANSFER)


@pytest.mark.parametrize("kind", ["sliding", "chunked"])
@pytest.mark.parametrize("tokens", [39, 40, 41, 47])
@pytest.mark.parametrize("error", [-1, +1])
def test_a_wrong_window_is_caught(monkeypatch, kind, tokens, error):
    model = Model(1, [CacheGroup("kv", [0], 2, [Part("key", 8)], kind=kind, window=9)])
    routes = kv.plan_routes(model, Layout(block_size=4), Layout(block_size=8))
    kv.check(routes.bind(range(tokens), range(12), range(12)))
    positions = CacheGroup.positions
    monkeypatch.setattr(CacheGroup, "positions", lambda *args: range(positions(*args).start + error, tokens))
    with pytest.raises(PlanError, match=r"arrives 0 times|holds no wanted token|more tokens than"):
        kv.check(routes.bind(range(tokens), range(12), range(12)))


@pytest.mark.parametrize("field", ["heads", "layers", "share"])
@pytest.mark.parametrize("sides", [{"prefill"}, {"decode"}, {"prefill", "decode"}])
def test_wrong_shards_are_caught(monkeypatch, field, sides):
    layouts = {side: Layout(tp=2, pp=2, pcp=2, block_size=size) for side, size in (("prefill", 4), ("decode", 8))}
    shards = Layout.shards

    def reversed_shards(layout, model):
        found = shards(layout, model)
        if layout not in [layouts[side] for side in sides]:
            return found
        return {
            name: tuple(a._replace(**{field: getattr(b, field)}) for a, b in zip(ranks, ranks[::-1], strict=True))
            for name, ranks in found.items()
        }

    monkeypatch.setattr(Layout, "shards", reversed_shards)
    transfer = kv.plan_routes(attention(4, layers=4), **layouts).bind(range(64), range(16), range(16))
    with pytest.raises(PlanError):
        kv.check(transfer)
