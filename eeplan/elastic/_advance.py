"""The one entry to both machines."""

from collections.abc import Callable
from typing import Any, TypeVar

from eeplan._values import brief
from eeplan.elastic._coordinator import Coordinator, advance_coordinator
from eeplan.elastic._engine import Engine, advance_engine
from eeplan.elastic.protocol import Effect, Event
from eeplan.errors import PlanError

State = TypeVar("State", Engine, Coordinator)
Advance = Callable[[Any, Event], tuple[Any, tuple[Effect, ...]]]


def advance(state: State, event: Event) -> tuple[State, tuple[Effect, ...]]:
    """The next state of an engine or a coordinator, and the effects for its driver to apply, in order."""
    if isinstance(state, Engine):
        return advance_engine(state, event)
    if isinstance(state, Coordinator):
        return advance_coordinator(state, event)
    raise PlanError(f"state={brief(state)} is not a machine", "pass an Engine or a Coordinator", field="state")


def checked_advance(function: Advance) -> Advance:
    if not callable(function):
        raise PlanError(
            f"advance={brief(function)} is not a function", "pass one like elastic.advance", field="advance"
        )
    return function
