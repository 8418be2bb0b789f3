"""One launch's words as settings, read as the frameworks' own argument parsers would."""

import json
import re
from typing import Any, NamedTuple

from eeplan.deployment._finding import Finding
from eeplan.deployment._flags import KNOWN_CONNECTORS, KV, OPTIONS, Option, switch
from eeplan.deployment._shell import Launch
from eeplan.deployment._syntax import END, MARK, UNKNOWN
from eeplan.deployment._variables import readable

_SHORT = {"-cc": "--compilation-config", "-sc": "--speculative-config"}
_FLAG = re.compile(r"--?[A-Za-z]")
_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce|skip|use|allow|async)-")
_HOLDS_FLAGS = re.compile(r"\$\W*\w*(args|flags|opts|options|params)\b|more flags", re.IGNORECASE)
_IN_JSON = re.compile(rf'"(?:[^"\\]|\\.)*+"?|(?P<bare>[\w.{UNKNOWN}{END}]++)', re.DOTALL)
_ONLY_NAMES = ("model", "host", "address")  # These are compared, never computed with, so marks do no harm.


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
    if value is None or isinstance(value, bool):
        return flag if value else f"no {flag}"
    return f"{flag} {text}" if flag.startswith("-") else f"{flag}={text}"


def brief(text: str) -> str:
    """A user's text, on one short line that a terminal will only print."""
    text = " ".join("".join(c if c.isprintable() else " " for c in readable(text)).split())
    return text if len(text) <= 200 else f"{text[:100]} ... {text[-95:]}"


def _unresolved(what: str, text: str, outcome: str = "so the checks that need it did not run") -> Finding:
    names = ", ".join(dict.fromkeys(brief(found[0]) for found in MARK.finditer(text)))
    name = re.search(r"\$\{?(\w+)", names)
    cure = (
        f"pass --set {name[1]}=VALUE"
        if name and name.start() == 0
        else "write the value out, or pass --set for what it reads"
    )
    return Finding(
        "warning", "unresolved", "", f"{what} depends on {brief(names)}, which is not known, {outcome}; {cure}"
    )


def _loads(text: str) -> Any:
    """JSON in which a value that is not known stands as a string."""
    return json.loads(_IN_JSON.sub(lambda m: f'"{m[0]}"' if UNKNOWN in (m["bare"] or "") else m[0], text))


class Arguments:
    """`settings` by name, and `findings` about the command as a whole."""

    def __init__(self, launch: Launch, framework: str) -> None:
        options = OPTIONS[framework]
        self.findings: list[Finding] = []
        self._environment = launch.environment
        self._names = {s.partition(".")[0]: name for name, o in options.items() for s in o.spellings.split()}
        self._first = {s: o.spellings.split()[0] for o in options.values() for s in o.spellings.split()}
        self._switches = {s for o in options.values() if o.read is switch for s in o.spellings.split()}
        self._flags: dict[str, Any] = {}
        self._dotted: dict[str, dict[str, Any]] = {}
        self._objects: dict[str, Any] = {}
        self._hidden: Finding | None = None  # Any flag that is not written out may be there.
        self._scan(launch.arguments, options["model"].spellings.split()[0])
        self.settings = {name: self._setting(name, option) for name, option in options.items()}

    def _canonical(self, flag: str) -> str:
        """argparse takes any prefix that only one flag has."""
        flag = _SHORT.get(flag, flag.replace("_", "-"))
        if flag not in self._names and flag != "--config" and len(flag) > 3 and flag.startswith("--"):
            longer = sorted(name for name in self._names if name.startswith(flag))
            if longer and all(name.startswith(longer[0]) for name in longer):
                flag = longer[0]
        first = self._first.get(flag, flag)
        return flag if "." in first else first

    def _scan(self, words: list[str], model_flag: str) -> None:
        groups: list[list[str]] = [[model_flag]]
        for word in words:
            if _FLAG.match(word):
                groups.append(word.split("=", 1))
            else:
                groups[-1].append(word)
        for number, (key, *values) in enumerate(groups):
            flag, _, path = key.partition(".")
            flag, taken = self._canonical(flag), 1
            if flag.startswith("--no-") and f"--{flag[5:]}" in self._switches:
                self._flags[f"--{flag[5:]}"], taken = False, 0
            elif not path and (flag in self._switches or _SWITCH.match(flag)):
                self._flags[flag], taken = True, 0
            elif values and UNKNOWN in values[0] and _HOLDS_FLAGS.search(readable(values[0])):
                taken = 0
            elif path:
                self._set_path(flag, path, "".join(values[:1]))
            elif flag == "--cudagraph-capture-sizes":
                self._flags[flag], taken = " ".join(values), len(values)
            elif values or number:
                self._flags[flag] = "".join(values[:1])
            for word in [flag, *values[taken:]]:
                if word.lstrip("-").startswith(UNKNOWN):
                    outcome = "and it may hold any flag, so the checks that need a default did not run"
                    self._hidden = _unresolved("the command", word, outcome)
                    self.findings.append(self._hidden)
                elif word != flag and not taken and model_flag not in self._flags and word.strip():
                    self._flags[model_flag] = word
        if "--config" in self._flags:
            message = f"{spell('--config', self._flags['--config'])} is not read, so the checks that need a default "
            self._hidden = Finding("warning", "unresolved", "", message + "did not run; write its settings as flags")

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
        text, dotted = self._flags.get(flag, "{}"), self._dotted.get(flag, {})
        try:
            found = _loads(text)
            if not isinstance(found, dict) and not (flag == "--compilation-config" and isinstance(found, int)):
                raise ValueError("it is not an object")
        except (ValueError, RecursionError) as error:
            if UNKNOWN in text:
                return _unresolved(flag, text)
            cure = "put it in single quotes, with double quotes around its keys and no trailing comma"
            return Finding("error", "script", "", f"{spell(flag, text)} is not JSON ({brief(str(error))}); {cure}")
        if dotted and flag in self._flags:
            message = f"{flag} is given both as JSON and by dotted flags, and vLLM keeps only the dotted keys; "
            self.findings.append(Finding("warning", "script", "", message + "move them into the JSON"))
        found = (found if isinstance(found, dict) else {}) | dotted
        extra = found.get("kv_connector_extra_config")
        if flag == KV and isinstance(extra, dict) and isinstance(children := extra.get("connectors"), list):
            known = (c for c in children if isinstance(c, dict) and c.get("kv_connector") in KNOWN_CONNECTORS)
            found |= next(known, {})  # The part of a MultiConnector that moves the cache between the sides.
        return found

    def _raw(self, spelling: str) -> Any:
        flag, *path = spelling.split(".")
        if not flag.startswith("-"):
            return self._environment.get(flag)
        if not path:
            return self._flags.get(flag)
        if flag not in self._objects:
            self._objects[flag] = self._object(flag)
        node = self._objects[flag]
        if isinstance(node, Finding):
            raise _Problem(node)
        for key in path:
            if isinstance(node, str) and UNKNOWN in node:
                raise _Problem(_unresolved(flag, node))
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def _setting(self, name: str, option: Option) -> Setting:
        spellings = option.spellings.split()
        try:
            for spelling in spellings:
                if (raw := self._raw(spelling)) is not None:
                    return Setting(self._read(name, option, spelling, raw), spelling, given=True)
        except _Problem as problem:
            return Setting(None, spelling, True, problem.args[0])
        flag = spellings[0].partition(".")[0]
        may_hide = flag.startswith("-") and flag not in self._flags and name not in _ONLY_NAMES
        return Setting(option.default, spellings[0], problem=self._hidden if may_hide else None)

    def _read(self, name: str, option: Option, spelling: str, raw: Any) -> Any:
        text = raw if isinstance(raw, str) else json.dumps(raw, ensure_ascii=False)
        if UNKNOWN in text and name not in _ONLY_NAMES:
            flag, _, path = spelling.partition(".")
            raise _Problem(_unresolved(f"{path} in {flag}" if path else flag, text))
        try:
            return option.read(raw)
        except ValueError as wanted:
            message = f"{spell(spelling, text or 'without a value')} cannot be read; use {wanted}"
            raise _Problem(Finding("error", "script", "", message)) from None
