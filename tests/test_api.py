"""The public API is recorded in `stored/api.txt`, so that a break shows. `python -m tests.test_api` records additions.

Each line is one promise: a name, a member, a parameter, a flag, or a word that users type in a configuration or read in
metrics. An addition adds lines and changes none.
"""

import ast
import enum
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import attrs

import eeplan
from eeexec import cli
from eeexec.frameworks import InterfaceError
from eeplan import PlanError
from eeplan._handoff._options import _ALIASES, Options
from eeplan._parts import PARTS

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests/stored/api.txt"
# A framework looks these up by name. They are made on demand, from its own classes.
LOOKED_UP = {"eeexec.frameworks.vllm.connector": "EeplanConnector", "eeexec.frameworks.vllm.eplb": "UseEeplan"}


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


def _attributes(kind):
    """The public ones that a constructor sets."""
    constructor = vars(kind).get("__init__")
    if constructor is None or (attrs.has(kind) and not hasattr(kind, "__attrs_init__")):
        return
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor)))):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and getattr(node.value, "id", None) == "self" and not node.attr.startswith("_"):
            yield node.attr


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
        yield from (f"{name}.{attribute}" for base in ours for attribute in _attributes(base))
        for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
            found = getattr(value, member)
            yield from _parameters(f"{name}.{member}", found) if inspect.isroutine(found) else [f"{name}.{member}"]
    else:
        yield from _parameters(name, value) if inspect.isroutine(value) else [name]


def public_modules():
    for path in sorted([*ROOT.glob("eeplan/**/*.py"), *ROOT.glob("eeexec/**/*.py")]):
        parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
        if not any(part.startswith("_") for part in parts) and "__all__" in path.read_text():
            yield ".".join(parts)


def _can_be_looked_up(module, name):
    try:
        return hasattr(importlib.import_module(module), name)
    except InterfaceError:  # It knows the name, and misses the framework.
        return True


def _configuration():
    source = "".join(path.read_text() for path in ROOT.glob("eeexec/**/*.py"))
    yield from (f"${variable}" for variable in re.findall(r'"(EEPLAN\w*)"', source))
    yield from (f"metric {metric}" for metric in re.findall(r'"(vllm:eeplan\w+)"', source))
    yield from (f"EEPLAN={part} in {framework}" for framework, parts in PARTS.items() for part in parts)
    yield from (f"kv_connector_extra_config {field.name}={field.default!r}" for field in attrs.fields(Options))
    yield from (f"kv_connector_extra_config {alias} is {option}" for alias, option in _ALIASES.items())
    yield from (f"{module}.{name}" for module, name in LOOKED_UP.items() if _can_be_looked_up(module, name))
    yield from (f"$ eeplan {flag}" for action in cli._parser(None)._actions for flag in action.option_strings)
    if hasattr(eeplan, "__version__"):
        yield "eeplan.__version__"


def api():
    lines = set(_configuration())
    for module in map(importlib.import_module, public_modules()):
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


def test_attributes_and_looked_up_names_are_noticed():
    class Server:
        __module__ = "eeexec"

        def __init__(self):
            self.port = self._socket = 0

    assert set(_promises("Server", Server)) == {"Server()", "Server.port"}
    assert not _can_be_looked_up("eeexec.frameworks.vllm.connector", "OtherConnector")


def test_the_reference_has_words_for_every_public_function_and_class():
    modules = map(importlib.import_module, public_modules())
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    defined = {name: value for name, value in public.items() if inspect.isclass(value) or inspect.isfunction(value)}
    assert [name for name, value in defined.items() if not value.__doc__] == []


if __name__ == "__main__":
    kept = set(RECORD.read_text().splitlines()) if RECORD.exists() else set()
    RECORD.write_text("".join(f"{line}\n" for line in sorted(kept | api())))
