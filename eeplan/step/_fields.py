"""Checks for the kinds of field that step values have. They run on every step, so good input is fast."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from eeplan._values import brief, instance, items, one_of, whole, within
from eeplan.errors import PlanError

MAX_TOKENS = 2**24
MAX_NAMES = 4096
_INT = {int}


class ConfigBase:
    """Base of the frozen configs. Its `__dict__` keeps their `derived` values."""


if TYPE_CHECKING:
    derived = functools.cached_property
else:

    class derived:
        """A `cached_property` that attrs leaves alone.

        attrs backs a real one with a `__getattr__`, which slows every read of a field.
        """

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute = compute

        def __get__(self, config: ConfigBase | None, owner: type) -> Any:
            if config is None:
                return property(self._compute)  # what it is to `help` and `inspect`
            value = self._compute(config)
            vars(config)[self._compute.__name__] = value
            return value


def boolean(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, np.bool_):
        raise PlanError(f"{name}={brief(value)} is not a boolean", "use True or False", field=name)
    return bool(value)


def wholes(name: str, values: Any, low: int = 0) -> tuple[int, ...]:
    """A list, tuple, range or array as plain ints, each `low` or more."""
    if type(values) is tuple:
        if not values:
            return values
    elif type(values) is list:
        values = tuple(values)
    else:
        listed = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(listed, list | tuple | range) or len(listed[: MAX_TOKENS + 1]) > MAX_TOKENS:
            raise PlanError(f"{name}={brief(values)} is not a list of counts", "use one like (8, 16)", field=name)
        values = tuple(listed)
    if not values or (_INT.issuperset(map(type, values)) and min(values) >= low):
        return values  # type: ignore[no-any-return]
    return tuple(whole(f"{name}[{index}]", value, low) for index, value in enumerate(values))


def flag(default: bool = False) -> Any:
    check: Any = attrs.Converter(lambda value, field: boolean(field.name, value), takes_field=True)
    return attrs.field(default=default, converter=check)


def number(default: int | None, low: int, high: int) -> Any:
    """A whole number. It may be None where None is its default."""
    check = within(low, high)
    return attrs.field(default=default, validator=attrs.validators.optional(check) if default is None else check)


def text(default: str | None) -> Any:
    def check(_: object, field: Any, value: Any) -> None:
        if value is not default:
            instance(field.name, value, str)

    return attrs.field(default=default, validator=check)


def texts() -> Any:
    """A tuple of names, in lower case; empty by default."""

    def convert(values: Any, field: Any) -> tuple[str, ...]:
        return tuple(instance(field.name, value, str).lower() for value in items(field.name, values, MAX_NAMES))

    check: Any = attrs.Converter(convert, takes_field=True)
    return attrs.field(default=(), converter=check)


def word(default: str | None, *others: str) -> Any:
    def check(_: object, field: Any, value: Any) -> None:
        one_of(field.name, value, (default, *others))

    return attrs.field(default=default, validator=check)
