"""One launch's words as settings, read as the frameworks' own argument parsers would."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from eeplan.deployment._finding import Finding, unresolved
from eeplan.deployment._flags import DYNAMO, KNOWN_CONNECTORS, KV, OPTIONS, Option, switch
from eeplan.deployment._gaps import ANY_FLAG, END, MARK, UNKNOWN, brief, gaps, with_gaps
from eeplan.deployment._launch import Launch
from eeplan.deployment._slips import meant_flag

_SHORT = {"-cc": "--compilation-config", "-sc": "--speculative-config", "-ac": "--attention-config"}
_FLAG = re.compile(r"--?[A-Za-z]")
_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce|skip|use|allow|async|is)-")
_NAMED_FOR_FLAGS = re.compile(r"\$\W*(@|\w*(args?|flags?|opts?|options|params|extra)\b)", re.IGNORECASE)
_IN_JSON = re.compile(rf'"(?:[^"\\]|\\.)*+"?|(?P<bare>[\w.{UNKNOWN}{END}]++)', re.DOTALL)


class Setting(NamedTuple):
    """`spelling` is how to name it in a message. If it has a `problem`, its value is not known."""

    value: Any
    spelling: str
    given: bool = False
    problem: Finding | None = None


class _Problem(Exception):
    """Its one argument is the finding."""


def spell(spelling: str, value: Any) -> str:
    """A setting as its user would write it."""
    flag, _, path = spelling.partition(".")
    text = brief(",".join(map(str, value)) if isinstance(value, tuple) else str(value))
    if path:
        shown = f"no {path}" if value is None else f"{path}={text.lower() if isinstance(value, bool) else text}"
        return f"{shown} in {flag}"
    if value is None or value is False:
        return f"no {flag}"
    if value is True:
        return flag if flag.startswith("-") else f"{flag}=1"
    return f"{flag} {text}" if flag.startswith("-") else f"{flag}={text}"


def _loads(text: str) -> Any:
    """JSON in which a value that is not known stands as a string."""
    return json.loads(_IN_JSON.sub(lambda m: f'"{m[0]}"' if UNKNOWN in (m["bare"] or "") else m[0], text))


def _is_json(text: str) -> bool:
    try:
        _loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _can_read(option: Option, text: str) -> bool:
    try:
        option.read(text)
    except ValueError:
        return False
    return True


def _holds_flags(word: str) -> bool:
    """Whether a gap that follows a flag stands for more flags, rather than for its value."""
    if not word.startswith(UNKNOWN):
        return False
    gap = gaps(word)[0]
    return bool(gap.flags or _NAMED_FOR_FLAGS.match(gap.label))


class _FlagTable:
    """The flags of one framework."""

    def __init__(self, options: Mapping[str, Option], *, takes_underscores: bool) -> None:
        self.options = options
        self._takes_underscores = takes_underscores
        spelt = [(spelling, option) for option in options.values() for spelling in option.spellings.split()]
        self.flags = {spelling.partition(".")[0] for spelling, _ in spelt}
        self.switches = {spelling for spelling, option in spelt if option.read is switch}
        self._first = {spelling: option.spellings.split()[0] for spelling, option in spelt}

    def canonical(self, flag: str) -> str:
        """argparse takes any prefix that only one flag has."""
        flag = _SHORT.get(flag, flag.replace("_", "-") if self._takes_underscores else flag)
        may_be_a_prefix = flag.startswith("--") and len(flag) > 3 and flag != "--config"
        if may_be_a_prefix and flag not in self.flags:
            longer = sorted(name for name in self.flags if name.startswith(flag))
            if longer and all(name.startswith(longer[0]) for name in longer):
                flag = longer[0]
        first = self._first.get(flag, flag)
        return flag if "." in first else first


@functools.cache
def _table(framework: str, is_dynamo: bool) -> _FlagTable:
    more = DYNAMO if is_dynamo and framework != "sglang" else {}
    return _FlagTable(OPTIONS[framework] | more, takes_underscores=framework != "sglang")


class Arguments:
    """`settings` by name, the `flags` that are written out, and `findings` about the command as a whole.

    `scope` is the launch's file, if advice must tell its arguments from those of other scripts.
    """

    def __init__(self, launch: Launch, framework: str, scope: str = "") -> None:
        self.findings: list[Finding] = []
        self._framework = framework
        self._scope = scope
        self._table = _table(framework, bool(launch.harness))
        self._environment = launch.environment
        self._flags: dict[str, Any] = {}
        self._dotted: dict[str, dict[str, Any]] = {}
        self._objects: dict[str, Any] = {}
        self._hidden: Finding | None = None  # Any flag that is not written out may be there.
        self._perhaps: dict[str, Finding] = {}  # flags that a condition may add
        self._scan(launch.arguments)
        self.flags = set(self._flags)
        self.may_have_more = self._hidden is not None
        self.settings = {name: self._setting(option) for name, option in self._table.options.items()}

    def _unresolved(self, what: str, text: str) -> Finding:
        return unresolved(what, text, file=self._scope)

    def _meant(self, written: str) -> str:
        """The flag in its first spelling. After a slip it reads on as if it were mended, so that it is one mistake."""
        flag = self._table.canonical(written)
        if flag in self._table.flags or UNKNOWN in flag or not (meant := meant_flag(self._framework, flag)):
            return flag
        message = f"{self._framework} has no flag {brief(written)}, so it does not start; use {meant}"
        self.findings.append(Finding("error", "script", "", message))
        return self._table.canonical(meant)

    def _scan(self, words: Sequence[str]) -> None:
        model_flag = self._table.options["model"].spellings.split()[0]
        runs: list[list[str]] = [[model_flag]]  # Each is a flag and the words after it. The model may come bare.
        for word in words:
            if _FLAG.match(word):
                runs.append(word.split("=", 1))
            else:
                runs[-1].append(word)
        for number, (key, *values) in enumerate(runs):
            written, _, path = key.partition(".")
            flag = self._meant(written)
            self._perhaps.pop(flag, None)
            taken = self._take(flag, path, values) if values or number else 0
            for word in [flag, *values[taken:]]:
                is_positional = word != flag and not taken and word.strip()
                if word.lstrip("-").startswith(UNKNOWN) or word == "...":
                    self._hide(with_gaps(word))
                elif is_positional and model_flag not in self._flags:
                    self._flags[model_flag] = word
        if "--config" in self._flags:
            flag = spell("--config", self._flags["--config"])
            message = f"{flag} was not found, so the checks that need a default did not run; pass that file too"
            self._hidden = Finding("warning", "unresolved", "", message)

    def _take(self, flag: str, path: str, values: Sequence[str]) -> int:
        """Notes a flag, and returns how many of the words after it are its own."""
        switches = self._table.switches
        negated = f"--{flag.removeprefix('--no-')}"
        if flag.startswith("--no-") and negated in switches:
            self._flags[negated] = False
            return 0
        is_ours = flag in self._table.flags
        is_a_switch = flag in switches if is_ours else _SWITCH.match(flag)
        if is_a_switch and not path:
            self._flags[flag] = True
            return 0
        if values and _holds_flags(values[0]):
            surely_holds_flags = bool(gaps(values[0])[0].flags)
            if surely_holds_flags or not is_ours:
                return 0
        if path:
            self._set_path(flag, path, "".join(values[:1]))
        elif flag == "--cudagraph-capture-sizes":
            sizes = [value for value in values if not _holds_flags(value)]
            self._flags[flag] = " ".join(sizes)
            return len(sizes)
        else:
            self._flags[flag] = "".join(values[:1])
        return 1

    def _hide(self, word: str) -> None:
        """A gap stands where a flag could."""
        if not (found := MARK.match(word.lstrip("-"))):
            return
        flags = gaps(found[0])[0].flags
        if flags and ANY_FLAG not in flags:
            for flag in flags:
                flag = self._table.canonical(re.sub("^--no-", "--", flag))
                self._perhaps[flag] = self._unresolved(flag, word)
        else:
            outcome = "and it may hold any flag, so the checks that need a default did not run"
            self._hidden = unresolved("the command", word, outcome, self._scope)
            self.findings.append(self._hidden)

    def _set_path(self, flag: str, path: str, text: str) -> None:
        *parents, last = path.removesuffix("+").split(".", 8)
        node = self._dotted.setdefault(flag, {})
        for key in parents:
            if not isinstance(node.get(key), dict):
                node[key] = {}
            node = node[key]
        try:
            node[last] = _loads(text)
        except (ValueError, RecursionError):
            node[last] = text

    def _object(self, flag: str) -> Any:
        """A flag's JSON, or the finding that says why it cannot be read."""
        text = self._flags.get(flag, "{}")
        dotted = self._dotted.get(flag, {})
        try:
            found = _loads(text if _is_json(text) else with_gaps(text))
            if not isinstance(found, dict) and not (flag == "--compilation-config" and isinstance(found, int)):
                raise ValueError("it is not an object")
        except (ValueError, RecursionError) as error:
            if UNKNOWN in with_gaps(text):
                return self._unresolved(flag, with_gaps(text))
            cure = "put it in single quotes, with double quotes around its keys and no trailing comma"
            return Finding("error", "script", "", f"{spell(flag, text)} is not JSON ({brief(str(error))}); {cure}")
        if dotted and flag in self._flags:
            message = f"{flag} is given both as JSON and by dotted flags, and vLLM keeps only the dotted keys; "
            self.findings.append(Finding("warning", "script", "", message + "move them into the JSON"))
        found = (found if isinstance(found, dict) else {}) | dotted
        extra = found.get("kv_connector_extra_config")
        if flag == KV and isinstance(extra, dict) and isinstance(children := extra.get("connectors"), list):
            # A MultiConnector is read as its part that moves the cache between the sides.
            known = (c for c in children if isinstance(c, dict) and c.get("kv_connector") in KNOWN_CONNECTORS)
            found = found | {"kv_connector_extra_config": {}} | next(known, found)
        return found

    def _raw(self, spelling: str) -> Any:
        flag, *path = spelling.split(".")
        if not flag.startswith("-"):
            return self._environment.get(flag)
        if flag in self._perhaps:
            raise _Problem(self._perhaps[flag])
        if not path:
            return self._flags.get(flag)
        if flag not in self._objects:
            self._objects[flag] = self._object(flag)
        node = self._objects[flag]
        if isinstance(node, Finding):
            raise _Problem(node)
        for key in path:
            if isinstance(node, str) and UNKNOWN in node:
                raise _Problem(self._unresolved(flag, node))
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def _setting(self, option: Option) -> Setting:
        spellings = option.spellings.split()
        try:
            for spelling in spellings:
                if (raw := self._raw(spelling)) is not None:
                    return Setting(self._read(option, spelling, raw), spelling, given=True)
        except _Problem as problem:
            finding: Finding = problem.args[0]
            if option.weight != "major" and finding.kind == "unresolved":
                finding = attrs.evolve(finding, severity="note")
            return Setting(None, spelling, given=True, problem=finding)
        flag = spellings[0].partition(".")[0]
        may_hide = flag.startswith("-") and flag not in self._flags and option.weight != "name"
        return Setting(option.default, spellings[0], problem=self._hidden if may_hide else None)

    def _read(self, option: Option, spelling: str, raw: Any) -> Any:
        text = raw if isinstance(raw, str) else json.dumps(raw, ensure_ascii=False)
        flag, _, path = spelling.partition(".")
        what = f"{path} in {flag}" if path else flag
        if UNKNOWN in text and option.weight != "name":
            raise _Problem(self._unresolved(what, text))
        try:
            return option.read(raw)
        except ValueError as wanted:
            if UNKNOWN in with_gaps(text) and not _can_read(option, text.lower()):
                raise _Problem(self._unresolved(what, with_gaps(text))) from None
            message = f"{spell(spelling, text or 'without a value')} cannot be read; use {wanted}"
            raise _Problem(Finding("error", "script", "", message)) from None
