import itertools
import pickle

import attrs
import pytest
from hypothesis import assume
from hypothesis import strategies as st

from eeplan import Layout, Model, PlanError, kv, testing


def ours(request):
    transfer = request.bind()
    return [leg for rank in range(request.routes.prefill.ranks) for leg in transfer.sends(rank)]


def blocks(request):
    for leg in ours(request):
        for src, dst, length in zip(leg.src_slots, leg.dst_slots, leg.lengths, strict=True):
            yield from ((leg.src, leg.dst, src // 16 + n, dst // 16 + n) for n in range(length // 16))


def case(tokens=range(32), model="smollm2-135m"):
    routes = kv.plan_routes(Model.preset(model), Layout(), Layout())
    tables = ({group.name: table for group in routes.model.groups} for table in ([5, 6], [8, 7]))
    return st.just(testing.Request(routes, tokens, tokens, 0, *tables))


def test_right_mappings_pass():
    assert testing.check_mapping(blocks, max_examples=40) == 40
    assert testing.check_mapping(ours, testing.requests(), max_examples=40) == 40
    assert testing.check_mapping(lambda _: [(0, 0, 6, 7), [0, 0, 5, 8]], case()) == 1


def test_any_replica_is_a_right_source():
    def other(request):
        return ours(attrs.evolve(request, request_key=request.request_key + 1))

    assert testing.check_mapping(other, max_examples=40) == 40


def test_a_fault_shrinks_to_the_smallest_request():
    def forgets_the_prefix_hit(request):
        return blocks(attrs.evolve(request, tokens=range(request.tokens.stop), request=range(request.request.stop)))

    with pytest.raises(testing.MappingError, match="smallest request") as caught:
        testing.check_mapping(forgets_the_prefix_hit)
    request = caught.value.request
    assert (request.routes.prefill, request.routes.decode, request.tokens.stop) == (Layout(), Layout(), 16)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("moves", "fault"),
    [
        ([], "arrives 0 times"),
        ([(0, 0, 5, 8), (0, 0, 5, 8), (0, 0, 6, 7)], "arrives 2 times"),
        (
            [(0, 0, 5, 7), (0, 0, 6, 8)],
            r"returned: \(0, 0, 5, 7\) \(0, 0, 6, 8\)\neeplan:   \(0, 0, 5, 8\) \(0, 0, 6, 7",
        ),
        ([(1, 0, 5, 8)], "src_rank=1"),
        ([(0, 0, 5.0, 8)], "not a whole number"),
        ([(0, 0, -1, 8)], "too small"),
        ([(0, 0, 2**70, 8)], "past the limit"),
        ([7], "use kv.Leg or"),
        ([(0, 0, 5)], "use kv.Leg or"),
        (7, "not a list"),
        ({0: 1}, "not a list"),
    ],
)
def test_a_wrong_or_malformed_result_is_named(moves, fault):
    with pytest.raises(testing.MappingError, match=fault):
        testing.check_mapping(lambda _: moves, case())


def test_an_endless_result_is_cut_short():
    with pytest.raises(testing.MappingError, match="more than"):
        testing.check_mapping(lambda _: itertools.repeat((0, 0, 5, 8)), case())


@pytest.mark.parametrize("cases", [case(range(20)), case(model="gpt-oss-120b")])
def test_block_moves_are_refused_where_they_cannot_be_right(cases):
    with pytest.raises(testing.MappingError, match="only whole, equal blocks"):
        testing.check_mapping(lambda _: [(0, 0, 5, 8), (0, 0, 6, 7)], cases)


def test_an_exception_is_a_failure_and_keeps_its_traceback():
    with pytest.raises(testing.MappingError, match="raised ZeroDivisionError") as caught:
        testing.check_mapping(lambda _: (1 // n for n in [0]), case())
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_check_that_proves_nothing_is_refused():
    calls = itertools.count()
    for arguments, message in [
        ((lambda _: None, case()), "nothing was checked"),
        ((lambda _: assume(False), case()), "nothing was checked"),
        ((lambda request: ours(request) if next(calls) else [], case()), "keep no state"),
        (("ours",), "cannot be called"),
        ((ours, [1]), "not a strategy"),
        ((ours, st.integers()), "pass a Request"),
    ]:
        with pytest.raises(PlanError, match=message):
            testing.check_mapping(*arguments)
