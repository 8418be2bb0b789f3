import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eeplan import CacheGroup, Layout, Model, Part, PlanError, experts, kv, serialize

# One document a line, as each format version wrote it. A stored file never changes: a new version adds its own.
STORED = Path(__file__).with_name("stored")


def values():
    window = CacheGroup("window", [1, 2], 2, [Part("key", 4, "int8"), Part("scale", 1)], kind="sliding", window=9)
    model = Model(2, [CacheGroup("all", [0], 1, [Part("latent", 8)]), window], draft_layers=1, experts=4, name="tiny")
    prefill = Layout(tp=2, pp=2, pcp=2, block_size={"all": 4, "window": 8}, interleave=2, layer_split=(1, 1))
    routes = kv.plan_routes(model, prefill, Layout(convention="sglang"), draft=True)
    transfer = routes.bind(range(8, 30), [7, 3, 5, 1], [2, 0], request=range(4, 32), request_key="id", layers=[0, 2])
    memory, placement = kv.Memory.dense(model, prefill, 0, 8), experts.Placement([[[0, 1], [2, 3], [0, 2]]], (0, 0, 1))
    return [model, prefill, routes, transfer, kv.Extent(1, 64, 12, logical_size=8), memory, placement]


def values_since_version_2():
    compressed = CacheGroup("compressed", [0], 1, [Part("scale", 2, "float8_e8m0fnu")], tokens_per_cell=4)
    ring = CacheGroup("ring", [0], 1, [Part("ids", 1, "int32")], kind="ring", window=8)
    routes = kv.plan_routes(Model(1, [compressed, ring]), Layout(block_size=8), Layout(tp=2, block_size=4))
    return [routes.bind(range(5, 22), [4, 1, 3], [9, 8, 7, 6, 5])]


VALUES = {1: values(), 2: values() + values_since_version_2()}


def stored(version):
    return (STORED / f"version-{version}.jsonl").read_text().splitlines()


@pytest.mark.parametrize("version", range(1, serialize.VERSION + 1))
def test_every_format_version_opens_whole(version):
    assert list(map(serialize.loads, stored(version))) == VALUES[version]


def test_the_format_changes_only_with_its_version():
    assert list(map(serialize.dumps, VALUES[serialize.VERSION])) == stored(serialize.VERSION)


def test_an_old_document_is_saved_again_as_the_same_value_in_the_new_format():
    assert [serialize.dumps(serialize.loads(document)) for document in stored(1)] == stored(2)[: len(stored(1))]


def test_each_version_has_its_own_keys():
    with pytest.raises(PlanError, match="unknown key 'tokens_per_cell'"):
        serialize.loads(stored(2)[0].replace('"version": 2', '"version": 1'))
    with pytest.raises(PlanError, match="lacks 'tokens_per_cell'"):
        serialize.loads(stored(1)[0].replace('"version": 1', '"version": 2'))


def test_text_may_be_saved_in_other_ways():
    text = json.dumps(json.loads(serialize.dumps(Layout(tp=2))), indent=2).replace("\n", "\r\n")
    assert {serialize.loads(saved) for saved in ("\ufeff" + text, text.encode("utf-16"))} == {Layout(tp=2)}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "upgrade eeplan"),
        ('"eeplan"', '"other"', "pass what dumps returned"),
        ('"Layout"', '"Layuot"', "did you mean 'Layout'"),
        ('"tp": 2', '"tp": 0', "tp=0 is too small"),
        ('"tp": 2,', "", "lacks 'tp'"),
        ('"tp": 2', '"tp": 2, "dp": 2', "unknown key 'dp'"),
        ("}}", "", "not JSON"),
    ],
)
def test_bad_documents_are_refused(old, new, message):
    with pytest.raises(PlanError, match=message):
        serialize.loads(serialize.dumps(Layout(tp=2)).replace(old, new))


def test_only_inputs_are_stored():
    with pytest.raises(PlanError, match="a Leg cannot be stored"):
        serialize.dumps(values()[3].sends(0)[0])


@given(st.sampled_from(VALUES[2]), st.sampled_from([None, True, -1, 3, 2**70, 1.5, "x", [], [[]], [1], {}]), st.data())
def test_any_damage_is_refused_or_gives_a_sound_value(value, junk, data):
    document = parent = json.loads(serialize.dumps(value))
    key = "value"
    while isinstance(parent[key], list | dict) and parent[key] and data.draw(st.integers(0, 5)) < 5:
        parent = parent[key]
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
    parent[key] = junk
    try:
        found = serialize.loads(json.dumps(document))
    except PlanError:
        return
    assert serialize.loads(serialize.dumps(found)) == found
