"""Files in, one `Deployment` out: which servers they launch, on which framework, and which side each is."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import attrs

from eeplan._values import instance, items, one_of
from eeplan.deployment import _releases, _roles
from eeplan.deployment._arguments import Arguments
from eeplan.deployment._finding import Finding, Unknown, placed
from eeplan.deployment._flags import ASCEND_CONNECTORS
from eeplan.deployment._forms._kinds import kind_of
from eeplan.deployment._gaps import RESERVED, brief
from eeplan.deployment._gather import Gathering, Source
from eeplan.deployment._launch import MAX_SERVERS, Launch, Place, Script, file_name, side_named_in
from eeplan.deployment._server import Server
from eeplan.deployment._shell import Given
from eeplan.errors import PlanError
from eeplan.layout import Convention
from eeplan.step import DEVICES
from eeplan.views import Record, Shown
from eeplan.views._text import plural

MAX_TEXT = 256 * 1024
NPUS = tuple(name for name in DEVICES if name not in ("cpu", "cuda"))

_ASCEND_VARIABLE = re.compile(r"(VLLM_ASCEND|ASCEND|PYTORCH_NPU|SGLANG_NPU|HCCL(?!_OVER_OFI|_GAUDI|_COMM_ID))_")
_ASCEND_WORD = re.compile("|".join((r"(^|=)(ascend|npu)$", "vllm_ascend", "AscendStore", *ASCEND_CONNECTORS)))


@attrs.frozen(repr=False)
class Deployment(Shown):
    """The servers that some files launch. Made by `read_scripts` or `eeexec.read_deployment`, and taken by `check`."""

    _servers: tuple[Server, ...]
    _findings: tuple[Finding, ...]
    _device: str | None

    @property
    def cache_dtype(self) -> str | None:
        """What to pass to `Model.from_hf_config` as `dtype`: the type that the scripts set, if eeplan knows it."""
        return next(filter(None, (server.modelled_dtype for server in self._servers)), None)

    def records(self) -> list[Record]:
        """A row for each server, with its flags' values; None where one is not known."""
        return [_record(server) for server in self._servers]

    def _headline(self) -> str:
        return plural(len(self._servers), "server")

    def __repr__(self) -> str:
        return f"<Deployment of {self._headline()}>"


def _record(server: Server) -> Record:
    record = {"where": f"{server.source}:{server.line}", "role": server.role or None, "framework": server.framework}
    record["connector"] = brief(server.get("connector")) if server.role and server.get("connector") else None
    sizes = {name: server.get(name) for name in ("tp", "dp", "pp", "pcp", "dcp", "block_size")}
    if server.framework == "sglang" and sizes["block_size"]:
        sizes["block_size"] = server.block_size
    return {**record, **sizes}


class ReadOptions(NamedTuple):
    """Those of `read_scripts`, as its caller gave them."""

    variables: Mapping[str, str] | None = None
    each: Mapping[str, Sequence[str]] | None = None
    roles: Sequence[str] | None = None
    device: str | None = None
    versions: Mapping[str, str] | None = None


def clean(name: str, text: object) -> str:
    text = instance(name, text, str).removeprefix("\ufeff")
    if "\0" in text or RESERVED.search(text):
        raise PlanError(f"{brief(name)} holds NUL or private-use characters, so it is not a script", "pass plain text")
    return re.sub(r"\r\r?\n|\r", "\n", text)


def shell_script(name: str, text: str) -> Script:
    return Script(name, text, place=Place(section=(name,)))


def _given(options: ReadOptions) -> Given:
    variables = {} if options.variables is None else options.variables
    each = {} if options.each is None else options.each
    if not isinstance(variables, Mapping):
        raise PlanError("variables must map names to text, as in {'TP': '8'}", field="variables")
    if not isinstance(each, Mapping):
        raise PlanError("each must map names to lists, as in {'ROLE': ['prefill', 'decode']}", field="each")
    values = {instance("a variable's name", name, str): clean(name, text) for name, text in variables.items()}
    choices = {}
    for name, texts in each.items():
        choices[instance("a variable's name", name, str)] = tuple(clean(name, text) for text in items(name, texts, 64))
    if not all(choices.values()):
        raise PlanError("each has a variable without values", "give it at least one", field="each")
    if sum(map(len, itertools.chain(values.values(), *choices.values()))) > MAX_TEXT:
        raise PlanError(f"the variables are past the limit of {MAX_TEXT // 1024} KiB", "pass shorter ones")
    return Given(values, choices)


def _is_on_npu(launch: Launch) -> bool:
    if any(map(_ASCEND_VARIABLE.match, launch.environment)) or "ascend" in launch.place.image:
        return True
    return any(map(_ASCEND_WORD.search, launch.arguments))


def _hint(launch: Launch, launches: Sequence[Launch]) -> str:
    """A file's name counts for more than a comment if the file has one launch."""
    by_file = side_named_in(file_name(launch.file))
    is_alone = all(other.line == launch.line for other in launches if other.file == launch.file)
    return (by_file or launch.hint) if is_alone else (launch.hint or by_file)


def _exists(server: Server) -> bool:
    """A rank that was only tried may be past the last."""
    if not server.place.rank:
        return True
    try:
        if server["node"] >= server["nodes"]:
            return False
        return server.framework == "sglang" or bool(server.dp_ranks.stop <= server["dp"])
    except Unknown:
        return True


def _removed_flags(server: Server, flags: set[str]) -> Iterator[Finding]:
    for release in server.releases.names:
        for flag, instead in _releases.REMOVED.get((server.framework, release), {}).items():
            if flag in flags:
                message = f"{server.framework} {release} has no {flag}, so it does not start; use {instead}"
                yield server.finding("error", "refused", message)


class _Read(NamedTuple):
    server: Server
    hint: str
    arguments: Arguments


def _servers(launches: Sequence[Launch], options: ReadOptions) -> list[_Read]:
    versions = _releases.checked(options.versions)
    is_on_npu = options.device is not None or any(map(_is_on_npu, launches))
    frameworks = ["vllm-ascend" if each.program == "vllm" and is_on_npu else each.program for each in launches]
    has_several = len({launch.file for launch in launches}) > 1
    parsed = [
        Arguments(launch, framework, brief(launch.file) if has_several else "")
        for launch, framework in zip(launches, frameworks, strict=True)
    ]
    flags = {flag for arguments in parsed for flag in arguments.flags}
    found = []
    for launch, framework, arguments in zip(launches, frameworks, parsed, strict=True):
        server = Server(
            framework=cast(Convention, framework),
            releases=_releases.choose(framework, versions.get(framework), launch.place.image, flags),
            settings=tuple(arguments.settings.items()),
            source=brief(launch.file),
            line=launch.line,
            place=launch.place,
            harness=launch.harness,
            may_have_more_flags=arguments.may_have_more,
            is_on_npu=is_on_npu and (framework != "sglang" or options.device is not None or _is_on_npu(launch)),
        )
        found.append(_Read(server, _hint(launch, launches), arguments))
    return [each for each in found if _exists(each.server)]


def gather(sources: Sequence[Source], options: ReadOptions) -> Gathering:
    if options.device is not None:
        one_of("device", options.device, NPUS)
    return Gathering(sources, _given(options))


def deployment_of(gathering: Gathering, files: Sequence[str], options: ReadOptions) -> Deployment:
    if not gathering.launches:
        reasons = [
            finding for finding in gathering.findings if finding.kind == "unresolved" or finding.severity == "error"
        ]
        raise PlanError(
            f"found 0 launches in {brief(', '.join(files))}"
            + "".join(f" ({f.where}: {f.message})" for f in reasons[:1]),
            "pass files with commands such as `vllm serve`, `sglang serve`, `python -m sglang.launch_server` or "
            "`python -m dynamo.vllm`; a --config file goes with the script that names it",
        )
    found = _servers(gathering.launches, options)
    servers = [each.server for each in found]
    findings = list(gathering.findings)
    if options.roles is None:
        servers, about_sides = _roles.inferred(servers, [each.hint for each in found])
        findings += about_sides
    else:
        servers = _roles.as_given(servers, options.roles)
    for server, (_, _, arguments) in zip(servers, found, strict=True):
        own = [*arguments.findings, *(setting.problem for setting in arguments.settings.values() if setting.problem)]
        findings += [placed(finding, server.where) for finding in dict.fromkeys(own)]
        findings += _removed_flags(server, arguments.flags)
    return Deployment(tuple(_roles.with_deployments(servers)), tuple(dict.fromkeys(findings)), options.device)


def read_scripts(
    scripts: Mapping[str, str],
    *,
    variables: Mapping[str, str] | None = None,
    roles: Sequence[str] | None = None,
    device: str | None = None,
    each: Mapping[str, Sequence[str]] | None = None,
    versions: Mapping[str, str] | None = None,
) -> Deployment:
    """Parse shell scripts, given as {name: text}. Nothing in them is run. `eeexec.read_deployment` reads other forms.

    `variables` supplies what they take from outside, such as {"TP": "8", "1": "prefill"}, and `each` has them read
    once for each value: {"ROLE": ["prefill", "decode"]}. `roles` gives each launch's side, in order. `device` names an
    NPU ("a2", "a3", ...), and so says that vLLM means vllm-ascend. `versions` picks releases: {"sglang": "1.0.1"}.
    """
    if not isinstance(scripts, Mapping) or not 0 < len(scripts) <= MAX_SERVERS:
        raise PlanError(
            f"scripts must map 1 to {MAX_SERVERS} names to their text, as in {{'launch.sh': text}}", field="scripts"
        )
    texts = {instance("a script's name", name, str): clean(name, text) for name, text in scripts.items()}
    if sum(map(len, texts.values())) > MAX_TEXT:
        raise PlanError(f"the scripts are past the limit of {MAX_TEXT // 1024} KiB", "pass only the launch commands")
    for name, text in texts.items():
        if (kind := kind_of(name, text)) != "shell":
            cause = f"{brief(name)} is {kind}, not a shell script"
            raise PlanError(cause, "read it with eeexec.read_deployment", field="scripts")
    options = ReadOptions(variables, each, roles, device, versions)
    gathering = gather([shell_script(name, text) for name, text in texts.items()], options)
    return deployment_of(gathering, list(texts), options)
