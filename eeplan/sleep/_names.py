"""Fields that hold the names of a worker's things."""

from typing import Any

import attrs

from eeplan._values import instance, items


def names(field: str, values: Any) -> tuple[str, ...]:
    """`values` as a tuple of names, each once, in the order given."""
    given = items(field, values, 1024)
    return tuple(dict.fromkeys(instance(f"{field}[{i}]", name, str) for i, name in enumerate(given)))


def names_field(default: tuple[str, ...] = (), *, sort: bool = False) -> Any:
    def convert(values: Any, field: Any) -> tuple[str, ...]:
        given = names(field.name, values)
        return tuple(sorted(given)) if sort else given

    return attrs.field(default=default, converter=attrs.Converter(convert, takes_field=True))
