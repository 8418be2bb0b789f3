"""Whatever takes the place of one argument of a good call, the planners raise a `PlanError` or nothing."""

import inspect

import numpy as np
import pytest

from eeplan import CacheGroup, Layout, Model, Part, PlanError, elastic, experts, kv, serialize, sleep, step

ODD = {
    "None": None,
    "huge": 10**5000,
    "negative": -1,
    "float": 1.5,
    "nan": float("nan"),
    "True": True,
    "text": "odd",
    "bytes": b"odd",
    "array": np.array([1, 2]),
    "array of text": np.array(["a", "b"]),
    "list of huge": [10**5000],
    "nested": [[None]],
    "dict": {1: 2},
    "object": object(),
}

MODEL = Model.preset("smollm2-135m")
ROUTES = kv.plan_routes(MODEL, Layout(), Layout())
TRANSFER = ROUTES.bind(range(20), [0, 1], [1, 0])
(LEG,) = TRANSFER.sends(0)
MEMORY = kv.Memory.dense(MODEL, Layout(), 0, 2)
CONFIG = step.Config(experts=4)
SYNC = step.SyncConfig()
ROW = step.sync_row(SYNC, None)
WORLD = elastic.World.of(2, experts=2, slots_per_rank=2)
LOADS = [[1.0, 2.0]]
PLACEMENT = experts.place(LOADS, 2, 1)
WORKER = sleep.Worker()

GOOD_CALLS = [
    (Part, "key", 4),
    (CacheGroup, "kv", [0], 1, [Part("key", 4)]),
    (Model, 30, MODEL.groups),
    (Model.preset, "kimi-k2"),
    (Layout,),
    (Layout().shards, MODEL),
    (Layout().stages, MODEL),
    (Layout().cache_bytes, MODEL, 10),
    (kv.plan_routes, MODEL, Layout(), Layout()),
    (ROUTES.bind, range(20), [0, 1], [1, 0]),
    (ROUTES.senders_to, 0, range(20)),
    (TRANSFER.receives, 0),
    (TRANSFER.legs_of, 0),
    (LEG.split, 4096),
    (kv.check, TRANSFER),
    (kv.plan_copy, LEG, MEMORY, MEMORY),
    (kv.Memory.dense, MODEL, Layout(), 0, 2),
    (kv.Extent, 0, 0, 8),
    (kv.Extent.of_view, 0, 0, [2], [1], 4),
    (kv.plan_regions, [kv.Extent(0, 0, 8)]),
    (kv.plan_endpoints, Layout(), "host", 7000),
    (kv.transfer_timeout_ms, {}),
    (kv.align_up, 1, 8),
    (step.Config,),
    (step.Draft,),
    (step.Device,),
    (step.SyncConfig,),
    (step.Batch, step.Mode.DECODE),
    (step.plan_forward, CONFIG, 1),
    (step.choose_moe_comm, CONFIG, 1),
    (step.comm_ranges, CONFIG),
    (step.sync_row, SYNC, None),
    (step.decide, SYNC, [ROW]),
    (step.plan_action, SYNC, step.decide(SYNC, [ROW]), ROW),
    (elastic.Deadlines,),
    (elastic.Member, 0),
    (elastic.plan_resize, WORLD, 3),
    (WORLD.rank, 0),
    (elastic.advance, elastic.Engine(0), elastic.protocol.Started()),
    (experts.place, LOADS, 2, 1),
    (experts.Placement, [[[0, 1]]]),
    (experts.plan_moves, PLACEMENT, PLACEMENT),
    (PLACEMENT.balance, LOADS),
    (sleep.Worker,),
    (sleep.Keep,),
    (sleep.plan_sleep, WORKER),
    (sleep.plan_wake, WORKER),
    (sleep.plan_recapture, WORKER),
    (serialize.dumps, MODEL),
    (serialize.loads, serialize.dumps(MODEL)),
]


def raw_errors(function, *arguments):
    signature = inspect.signature(function)
    good = signature.bind(*arguments).arguments
    function(**good)
    for parameter in signature.parameters:
        for name, value in ODD.items():
            try:
                function(**good | {parameter: value})
            except PlanError:
                pass
            except Exception as error:
                yield f"{parameter}={name}: {type(error).__name__}"


@pytest.mark.parametrize("call", GOOD_CALLS, ids=lambda call: call[0].__qualname__)
def test_an_odd_argument_raises_no_other_error(call):
    assert list(raw_errors(*call)) == []


def test_another_error_is_noticed():
    assert "count=text: TypeError" in raw_errors(lambda count: range(count), 1)
