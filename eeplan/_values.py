"""What every frozen value shares: checked fields, and arrays that compare and hash by content."""

import contextlib
import difflib
import itertools
import numbers
import operator
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar, cast

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from eeplan.errors import PlanError

Ints = NDArray[np.int64]
T = TypeVar("T")

MAX_INT = 2**62
MAX_RANKS = 16_384
MAX_SECONDS = 365 * 86_400


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print an int of thousands of digits."""
        if x.bit_length() > 1000:
            return f"<an int of {x.bit_length():,} bits>"
        return super().repr_int(x, level)


brief = _Brief().repr  # A value in a message: short, whatever the value.


def whole(name: str, value: Any, low: int = 0, high: int = MAX_INT) -> int:
    """`value` as a plain int from `low` to `high`. Takes numpy integers; refuses floats and bools."""
    if type(value) is not int:
        value = _as_int(name, value, low)
    if value < low:
        raise PlanError(f"{name}={brief(value)} is too small", f"use {low} or more", field=name)
    if value > high:
        raise PlanError(f"{name}={brief(value)} is past the limit", f"use {high:,} or less", field=name)
    return value  # type: ignore[no-any-return]


def _as_int(name: str, value: Any, low: int) -> int:
    if not isinstance(value, bool | np.bool_):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise PlanError(f"{name}={brief(value)} is not a whole number", f"use an int, {low} or more", field=name)


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` hold `count`."""
    return -(-count // size)


def within(low: int = 0, high: int = MAX_INT) -> Callable[[Any, Any, Any], None]:
    """An attrs validator that applies `whole` under the field's own name, and stores the plain int."""
    return lambda self, field, value: object.__setattr__(self, field.name, whole(field.name, value, low, high))


def seconds(name: str, value: Any) -> float:
    """`value` as the length of a wait: at least a millisecond, and never for ever."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0.001 <= value <= MAX_SECONDS):
        raise PlanError(
            f"{name}={brief(value)} is not a deadline",
            f"give seconds, from 0.001 to {MAX_SECONDS:,}",
            field=name,
        )
    return float(value)


def seconds_or_zero(name: str, value: Any) -> float:
    """`seconds`, for a call that may also just look and return."""
    if isinstance(value, numbers.Real) and value == 0:
        return 0.0
    return seconds(name, value)


def deadline(_: object, field: "attrs.Attribute[float]", value: object) -> None:
    """An attrs validator that applies `seconds` under the field's own name."""
    seconds(field.name, value)


def one_of(name: str, value: Any, choices: Collection[T]) -> T:
    """`value` if it is among `choices`; the refusal lists them, the closest first."""
    is_one_value = not isinstance(value, np.ndarray)  # An array would be compared item by item.
    if is_one_value and any(value == choice for choice in choices):
        return cast(T, value)
    names = [str(choice) for choice in choices]
    close = difflib.get_close_matches(value[:100].lower() if isinstance(value, str) else brief(value), names, 1)
    hint = f"did you mean {close[0]!r}? Use" if close else "use"
    raise PlanError(f"{name}={brief(value)} is not known", f"{hint} one of: {', '.join(names)}", field=name)


def instance(name: str, value: object, kind: type[T]) -> T:
    """`value` if it is a `kind`."""
    if not isinstance(value, kind):
        raise PlanError(f"{name}={brief(value)} is a {type(value).__name__}", f"pass a {kind.__name__}", field=name)
    return value


def of_type(kind: type) -> Callable[[Any, Any, Any], object]:
    """An attrs validator that applies `instance` under the field's own name."""
    return lambda _, field, value: instance(field.name, value, kind)


def items(name: str, values: Any, most: int) -> tuple[Any, ...]:
    """`values` as a tuple of at most `most` items. Refuses text, mappings and what cannot be iterated."""
    if isinstance(values, str | bytes | Mapping) or not np.iterable(values):
        raise PlanError(f"{name}={brief(values)} is not a list", "pass a list or a tuple", field=name)
    taken = tuple(itertools.islice(values, most + 1))
    if len(taken) > most:
        raise PlanError(f"{name} has more than {most:,} items, which is the limit", "pass fewer", field=name)
    return taken


def nearest(value: int, valid: Iterable[int]) -> str:
    """The valid neighbours of `value`, worded for a refusal: '4 or 8'."""
    options = set(valid)
    below = max((option for option in options if option < value), default=None)
    above = min((option for option in options if option > value), default=None)
    return " or ".join(str(option) for option in (below, above) if option is not None)


def frozen(values: ArrayLike, dtype: DTypeLike = np.int64) -> NDArray[Any]:
    """A read-only array over `bytes`, which numpy refuses to make writable again."""
    array = np.asarray(values, dtype)
    base = cast(object, array.base)
    if type(base) is bytes:
        return array
    if type(base) is memoryview and base.readonly and isinstance(base.obj, _Sealed):
        return array
    return np.ndarray(array.shape, array.dtype, array.tobytes())


class _Sealed(np.ndarray):
    """Marks memory that its maker has let go of."""


def sealed(array: Ints) -> Ints:
    """`frozen` without the copy, for a large flat array that the caller has just made and will not keep."""
    return np.frombuffer(array.view(_Sealed).data.toreadonly(), array.dtype)


def array_field(dtype: DTypeLike = np.int64) -> Any:
    """An attrs field, for a `Value`, that holds a `frozen` array and compares and hashes by content."""
    return attrs.field(converter=lambda v: frozen(v, dtype), eq=lambda a: (a.shape, a.tobytes()))


class Value:
    """Base of attrs classes with array fields: a copy or a pickle is rebuilt, so it is frozen too."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        fields = attrs.fields(type(self))  # type: ignore[arg-type]
        return _rebuild, (type(self), {f.alias: getattr(self, f.name) for f in fields if f.init})


def _rebuild(cls: type[T], fields: dict[str, Any]) -> T:
    return cls(**fields)
