"""The types of a cache's elements, and their names."""

import re
from collections.abc import Collection
from typing import Any

from eeplan._values import brief
from eeplan.errors import PlanError

ITEM_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float8_e8m0fnu": 1,
    "int64": 8,
    "int32": 4,
    "int8": 1,
    "uint8": 1,
}


def known_dtype(field: str, value: Any, names: Collection[str]) -> str:
    """`value` if it is among `names`.

    Types of different sizes have near names, such as fp4 and fp8, or mxfp8 and fp8. So the refusal suggests only
    a name that `value` spells differently, or is the start of.
    """
    if isinstance(value, str) and value in names:
        return value
    typed = _letters(brief(value))
    meant = [name for name in names if _letters(name) == typed]
    meant = meant or [name for name in names if _letters(name).startswith(typed)]
    hint = f"did you mean {meant[0]!r}? Use" if len(meant) == 1 else "use"
    raise PlanError(f"{field}={brief(value)} is not known", f"{hint} one of: {', '.join(names)}", field=field)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
