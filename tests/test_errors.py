"""A refusal's field, cause and cure are attributes, so that no program has to read its text."""

import pickle

import pytest

from eeplan import Layout, Model, PlanError, kv


def test_a_refusal_has_its_parts_as_attributes():
    with pytest.raises(PlanError) as raised:
        Layout(tp=0)
    error = raised.value
    assert (error.field, error.cause, error.cure) == ("tp", "tp=0 is too small", "use 1 or more")
    assert str(error) == "tp=0 is too small; use 1 or more"


def test_the_parts_survive_a_prefix_and_a_pickle():
    with pytest.raises(PlanError) as raised:
        kv.plan_routes(Model.preset("deepseek-v3"), Layout(), Layout(pp=100))
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.field, error.cure) == ("pp", "use pp=61 or less")
    assert error.cause.startswith("decode: pp=100 ")
    assert str(error) == str(raised.value)


def test_one_message_is_the_cause():
    error = PlanError("no; never")
    assert (str(error), error.cause, error.cure, error.field) == ("no; never", "no; never", "", "")
