"""Scripts in, one `Deployment` out: which servers they launch, on which framework, and which side each is."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import attrs

from eeplan._values import instance, items, one_of
from eeplan.deployment._arguments import Arguments, brief
from eeplan.deployment._finding import Finding, Unknown
from eeplan.deployment._flags import ASCEND_CONNECTORS
from eeplan.deployment._server import Server
from eeplan.deployment._shell import MAX_SERVERS, Launch, Shell, file_name, side_named_in
from eeplan.deployment._syntax import RESERVED
from eeplan.errors import PlanError
from eeplan.layout import Convention
from eeplan.step import DEVICES
from eeplan.views import Record, Shown
from eeplan.views._text import plural

MAX_TEXT = 256 * 1024
SIDES = ("prefill", "decode")
NPUS = tuple(name for name in DEVICES if name not in ("cpu", "cuda"))

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "prefill": "prefill", "decode": "decode"}
_ASCEND = re.compile("|".join((r"\b(VLLM_ASCEND|ASCEND|HCCL|PYTORCH_NPU)_", r"(^|[\0=])ascend\0", *ASCEND_CONNECTORS)))
_ALIASES = {"fp8_e4m3": "fp8", "half": "float16", "bf16": "bfloat16", "float": "float32"}
_MODELLED = (
    "float16", "bfloat16", "float32", "int8", "fp8", "fp8_e5m2", "fp8_ds_mla", "fp8_per_token_head",
    "int8_per_token_head",
)  # fmt: skip


def role_flag(server: Server, side: str) -> str:
    """What makes `server` that side."""
    vllm = "kv_producer" if side == "prefill" else "kv_consumer"
    return server.flag("role", side if server.framework == "sglang" else vllm)


def cache_dtype(server: Server) -> str:
    """One name for each type that a cache can have; "auto" leaves it to the model."""
    name: str = server["dtype"] if server["cache_dtype"] == "auto" else server["cache_dtype"]
    return _ALIASES.get(name, name)


@attrs.frozen(repr=False)
class Deployment(Shown):
    """The servers that some scripts launch. Made by `read_scripts`, and taken by `check`."""

    _servers: tuple[Server, ...]
    _findings: tuple[Finding, ...]
    _device: str | None

    @property
    def cache_dtype(self) -> str | None:
        """What to pass to `Model.from_hf_config` as `dtype`: the type that the scripts set, if eeplan knows it."""
        known = (cache_dtype(s) for s in self._servers if s.get("cache_dtype") and s.get("dtype"))
        return next((name for name in known if name in _MODELLED), None)

    def records(self) -> list[Record]:
        """A row for each server, with its flags' values; None where one is not known."""
        sizes = ("tp", "dp", "pp", "pcp", "dcp", "block_size")
        return [
            {"where": f"{s.source}:{s.line}", "role": s.role or None, "framework": s.framework}
            | {"connector": brief(s.get("connector")) if s.role and s.get("connector") else None}
            | {name: s.get(name) for name in sizes}
            for s in self._servers
        ]

    def _headline(self) -> str:
        return plural(len(self._servers), "server")

    def __repr__(self) -> str:
        return f"<Deployment of {self._headline()}>"


def _clean(name: str, text: object) -> str:
    text = instance(name, text, str).removeprefix("\ufeff")
    if "\0" in text or RESERVED.search(text):
        raise PlanError(f"{brief(name)} holds NUL or private-use characters, so it is not a script", "pass plain text")
    return re.sub(r"\r\r?\n|\r", "\n", text)


def _shells(scripts: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, Shell]:
    if not isinstance(scripts, Mapping) or not 0 < len(scripts) <= MAX_SERVERS:
        raise PlanError(
            f"scripts must map 1 to {MAX_SERVERS} names to their text, as in {{'launch.sh': text}}", field="scripts"
        )
    if not isinstance(variables, Mapping):
        raise PlanError("variables must map names to text, as in {'TP': '8'}", field="variables")
    texts = {instance("a script's name", name, str): _clean(name, text) for name, text in scripts.items()}
    given = {instance("a variable's name", name, str): _clean(name, text) for name, text in variables.items()}
    if sum(map(len, (*texts.values(), *given.values()))) > MAX_TEXT:
        raise PlanError(f"the scripts are past the limit of {MAX_TEXT // 1024} KiB", "pass only the launch commands")
    shells, work = {}, 0
    for name in texts:
        shells[name] = Shell(name, texts, given, work)
        work = shells[name].variables.work
    used = {name for shell in shells.values() for name in shell.used}
    return {name: shell for name, shell in shells.items() if name not in used}


def _about_script(name: str, shell: Shell) -> Iterator[Finding]:
    if not shell.launches:
        yield Finding(
            "warning", "script", name, "it launches no server, and no other script runs or sources it; leave it out"
        )
    for file, line, flag in shell.cut_off:
        message = f"{brief(flag)} and what follows are cut off from the launch, so the shell runs them as a command; "
        cure = "end the line before with a backslash, with no space after it and no comment or blank line between"
        yield Finding("error", "script", f"{brief(file)}:{line}", message + cure)
    if shell.launches and (assumed := shell.variables.assumed):
        values = brief(", ".join(f"{key}={value}" for key, value in assumed.items()))
        yield Finding("note", "unresolved", name, f"read with the script's own defaults, {values}; --set gives others")


def _needs_a_side(server: Server) -> bool:
    try:
        return server.connector is not None
    except Unknown:
        return True


def _with_sides(servers: list[Server], hints: list[str], findings: list[Finding]) -> list[Server]:
    """The flags decide; where they cannot, the name or comment of each launch does, and then their order."""
    roles = [_ROLES.get(server.get("role"), "") for server in servers]
    loose = [n for n, server in enumerate(servers) if not roles[n] and _needs_a_side(server)]
    said = {n: hints[n] for n in loose if hints[n]}
    missing = [side for side in SIDES if side not in (*roles, *said.values())]
    if len(loose) > 1 and len(said) == len(loose) and missing:
        said, missing = {}, [side for side in SIDES if side not in roles]  # All hints name one side, so they are idle.
    rest = [n for n in loose if n not in said]
    ordered = dict(zip(rest, missing, strict=True)) if len(rest) == len(missing) else {}
    servers = [attrs.evolve(s, role=roles[n] or said.get(n) or ordered.get(n, "")) for n, s in enumerate(servers)]
    for n in loose if len(servers) > 1 else ():
        server, how = servers[n], "its file name or comment" if n in said else "the order of the launches"
        if server.role:
            message = f"its flags name no side, so it is taken as {server.role} from {how}; --roles says otherwise"
            findings.append(server.finding("note", "script", message))
        else:
            message = "nothing says which side it is, so no pair with it was checked; pass --roles"
            findings.append(server.finding("warning", "unresolved", message))
    for server, hint in zip(servers, hints, strict=True):
        if {*hints} >= {*SIDES} and server.get("role") in _ROLES and hint not in ("", *(s.role for s in servers)):
            message = f"it is called {hint}, but has {server.flag('role')}, so no server is {hint}; "
            findings.append(server.finding("error", "mismatch", message + f"use {role_flag(server, hint)}"))
    return servers


def _is_ascend(launch: Launch) -> bool:
    return bool(_ASCEND.search("\0".join((*launch.arguments, *launch.environment, ""))))


def read_scripts(
    scripts: Mapping[str, str],
    *,
    variables: Mapping[str, str] | None = None,
    roles: Sequence[str] | None = None,
    device: str | None = None,
) -> Deployment:
    """Parse launch scripts, given as {name: text}. Nothing in them is run.

    `variables` supplies what they take from outside, such as {"TP": "8", "1": "prefill"}. `roles` gives each
    launch's side, in order. `device` names an NPU ("a2", "a3", ...), and so says that vLLM means vllm-ascend.
    """
    if device is not None:
        one_of("device", device, NPUS)
    shells = _shells(scripts, {} if variables is None else variables)
    launches = [launch for shell in shells.values() for launch in shell.launches]
    if not 0 < len(launches) <= MAX_SERVERS:
        raise PlanError(
            f"found {len(launches)} launches in {brief(', '.join(scripts))}",
            f"pass scripts with 1 to {MAX_SERVERS} commands such as `vllm serve`, `sglang serve` or `python -m "
            "sglang.launch_server`",
        )
    findings = [finding for name, shell in shells.items() for finding in _about_script(brief(name), shell)]
    ascend = device is not None or any(_is_ascend(launch) for launch in launches)
    servers, hints, about = [], [], []
    for launch in launches:
        framework = cast(Convention, "vllm-ascend" if launch.program == "vllm" and ascend else launch.program)
        read = Arguments(launch, framework)
        servers.append(Server(framework, tuple(read.settings.items()), brief(launch.file), launch.line, launch.local))
        about.append([*read.findings, *(s.problem for s in read.settings.values() if s.problem)])
        by_file = side_named_in(file_name(launch.file))
        alone = len({other.line for other in launches if other.file == launch.file}) == 1
        hints.append(by_file or launch.hint if alone else launch.hint or by_file)
    if roles is None:
        servers = _with_sides(servers, hints, findings)
    else:
        sides = [one_of("roles", role, SIDES) for role in items("roles", roles, MAX_SERVERS)]
        if len(sides) != len(servers):
            raise PlanError(
                f"roles names {len(sides)} sides for {len(servers)} launches",
                "give one for each, in order",
                field="roles",
            )
        servers = [attrs.evolve(server, role=side) for server, side in zip(servers, sides, strict=True)]
        for server in servers:
            if _ROLES.get(server.get("role"), server.role) != server.role:
                raise PlanError(
                    f"roles contradicts {server.flag('role')} at {server.where}", "change one of them", field="roles"
                )
    findings += [attrs.evolve(f, where=server.where) for server, own in zip(servers, about, strict=True) for f in own]
    return Deployment(tuple(servers), tuple(dict.fromkeys(findings)), device)
