"""The public API is recorded in `stored/api.txt`, so that a break shows. `python -m tests.test_api` records additions.

Each line is one promise: a name, a member, a parameter or a flag. An addition adds lines and changes none.
"""

import enum
import importlib
import inspect
import re
from pathlib import Path

import attrs

from eeexec import cli
from eeplan import PlanError

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests/stored/api.txt"


def _parameters(name, function):
    try:
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    except (TypeError, ValueError):
        return
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name}({', '.join(required)})"
    for index, p in enumerate(parameters):
        place = f"at {index}" if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.description
        default = "" if p.default is p.empty else "=" + re.sub(r" at 0x\w+", "", repr(p.default))
        if default or p.kind is not p.POSITIONAL_OR_KEYWORD or p.name not in required[: index + 1]:
            yield f"{name}({p.name}{default}) {place}"


def _promises(name, value):
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
    elif inspect.isclass(value):
        signature = list(_parameters(name, value))
        yield from signature
        if not signature or value is PlanError:  # It was released without a signature of its own.
            yield name
        ours = [base for base in value.__mro__ if base.__module__.startswith(("eeplan", "eeexec"))]
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2] if issubclass(value, Exception))
        for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
            found = getattr(value, member)
            yield from _parameters(f"{name}.{member}", found) if inspect.isroutine(found) else [f"{name}.{member}"]
    else:
        yield from _parameters(name, value) if inspect.isroutine(value) else [name]


def _public_modules():
    for path in sorted([*ROOT.glob("eeplan/**/*.py"), *ROOT.glob("eeexec/**/*.py")]):
        parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
        if not any(part.startswith("_") for part in parts) and "__all__" in path.read_text():
            yield ".".join(parts)


def api():
    lines = set()
    for module in map(importlib.import_module, _public_modules()):
        for name in module.__all__:
            lines.update(_promises(f"{module.__name__}.{name}", getattr(module, name)))
    for command in cli._COMMANDS:
        (commands,) = cli._parser(command)._subparsers._group_actions
        for action in commands.choices[command]._actions:
            lines.update(f"$ eeplan {command} {flag}" for flag in action.option_strings or [action.dest])
    return lines


def test_no_promise_is_broken_and_none_is_made_by_accident():
    recorded, found = set(RECORD.read_text().splitlines()), api()
    assert sorted(recorded - found) == [], "programs written against a release would break"
    assert sorted(found - recorded) == [], "if these are meant to be public for ever, run: python -m tests.test_api"


def test_a_break_shows_and_an_addition_does_not():
    @attrs.frozen
    class Plan:
        __module__ = "eeplan"
        size: int

    before = set(_promises("f", lambda a, b=1: None))
    assert before < set(_promises("f", lambda a, b=1, c=2, *, d=3: None))
    for broken in (lambda x, b=1: None, lambda a, b=2: None, lambda a, c=2, b=1: None, lambda a, b=1, *, d: None):
        assert before - set(_promises("f", broken))
    assert set(_promises("Plan", Plan)) == {"Plan(size)", "Plan.size"}


if __name__ == "__main__":
    kept = set(RECORD.read_text().splitlines()) if RECORD.exists() else set()
    RECORD.write_text("".join(f"{line}\n" for line in sorted(kept | api())))
