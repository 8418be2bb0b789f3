"""Runs every check on each server and each pair, and gathers the report."""

import numbers
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from eeplan import _values
from eeplan._values import instance, whole
from eeplan.deployment import _capacity, _devices, _instances, _layouts, _models, _own, _pairs, _ports, _sides
from eeplan.deployment._cost import Cost, cost
from eeplan.deployment._finding import SEVERITIES, Finding, Unknown, placed
from eeplan.deployment._gaps import brief
from eeplan.deployment._launch import SIDES
from eeplan.deployment._read import Deployment
from eeplan.deployment._refusals import refused
from eeplan.deployment._server import Server
from eeplan.errors import PlanError
from eeplan.model import Model
from eeplan.views import Record, Shown
from eeplan.views._text import plural
from eeplan.weights import Checkpoint

MAX_TOKENS = 2**21


@attrs.frozen(repr=False)
class Report(Shown):
    """`findings`, the gravest first, and the cost of a request for each pair of sides that could be planned."""

    deployment: Deployment
    findings: tuple[Finding, ...]
    costs: tuple[Cost, ...]

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def records(self) -> list[Record]:
        return [attrs.asdict(finding) for finding in self.findings]

    def _counts(self) -> str:
        counts = Counter(finding.severity for finding in self.findings)
        text = ", ".join(plural(counts[severity], severity) for severity in SEVERITIES)
        if any(finding.kind == "unresolved" and finding.severity == "warning" for finding in self.findings):
            text += "; some checks did not run"
        return text

    def _headline(self) -> str:
        return "\n".join([*map(str, self.costs), self._counts()])

    def __str__(self) -> str:
        lines = [": ".join(filter(None, (f.severity, f.where, f.message))) for f in self.findings]
        paragraphs = [str(self.deployment), "\n".join(lines), *map(str, self.costs), self._counts()]
        return "\n\n".join(filter(None, paragraphs))

    def __repr__(self) -> str:
        return f"<Report of {self._counts()}>"


def _assumptions(p: Server, d: Server) -> Iterator[Finding]:
    """What the cost takes for granted."""
    hybrid = "state" in p.kinds
    for server in (p, d):
        if hybrid or not (server.gives("block_size") or server.is_on_npu):
            who = "an attention back end may pick another"
            if hybrid:
                who = "the framework may raise it for a hybrid model"
            message = f"descriptors and prefix hits are for {server.flag('block_size', server.block_size)}; {who}"
            yield server.finding("note", "unresolved", message)
    stored = p.model.groups[0].parts[0].dtype
    wanted = p.cache_dtype
    if wanted != "auto" and not stored.startswith(re.sub("_.*", "", wanted).replace("fp8", "float8")):
        yield p.finding("note", "unresolved", f"sizes are for a cache of {stored}, not {brief(wanted)}")


def _releases(servers: Sequence[Server]) -> Iterator[Finding]:
    for server in servers:
        reason = f", {server.releases.reason}" if server.releases.reason else ""
        message = f"flags and refusals are those of {server.framework} {server.releases}{reason}; "
        yield Finding("note", "refused", "", message + f"--version {server.framework}=RELEASE picks one")


def _of_one(
    server: Server, servers: Sequence[Server], device: str | None, memory_gib: float | None
) -> Iterator[Iterator[Finding]]:
    yield _layouts.sizes(server)
    yield _layouts.layer_split(server)
    yield _own.parts(server)
    yield _own.settings(server)
    yield _sides.has_rules(server)
    yield _sides.kept_block_size(server)
    for side in SIDES:
        for size in ("tp", "dp", "pp"):
            yield _sides.declared_size(server, servers, side, size)
    if _layouts.fault(server):
        return
    yield _capacity.regions(server)
    yield _capacity.mc2_mask(server, device)
    yield _capacity.mc2_capacity(server, device)
    yield _capacity.hccl_buffer(server, device)
    yield _capacity.deepep_buffer(server)
    yield _capacity.expert_slots(server)
    yield _devices.fit(server, memory_gib)


def _of_each_launch(server: Server) -> Iterator[Iterator[Finding]]:
    """These look at its ranks and devices, in which launches that are otherwise alike differ."""
    yield _instances.node_rank(server)
    if not _layouts.fault(server):
        yield _devices.enough(server)


def _of_a_pair(p: Server, d: Server) -> Iterator[Iterator[Finding]]:
    yield _sides.same_connector(p, d)
    if p.framework != d.framework:
        return
    yield _sides.same_model(p, d)
    yield _sides.same_dtype(p, d)
    yield _sides.known_blocks(p, d)
    yield _sides.declared_split(p, d)
    yield _sides.engine_ids(p, d)
    yield refused((p, d))
    yield _own.handshake(p, d)
    yield _ports.side_channel(p, d)


def _gather(checks: Iterable[Iterator[Finding]]) -> Iterator[Finding]:
    for found in checks:
        try:
            yield from found
        except (Unknown, PlanError):  # A value is unknown, or a layout impossible: another finding says so.
            continue


def _findings(
    servers: Sequence[Server], pairs: Sequence[tuple[Server, Server]], device: str | None, memory_gib: float | None
) -> Iterator[Finding]:
    yield from _releases(servers)
    yield from _sides.both_present(servers)
    for alike in _pairs.alike(servers):
        yield from _gather(_of_one(alike[0], servers, device, memory_gib))
        yield from _gather([refused(*((server,) for server in alike))])
    for server in servers:
        yield from _gather(_of_each_launch(server))
    sizes = Counter(p.deployment for p, _ in pairs)
    for p, d in pairs:
        may_be_alternatives = p.place.is_excerpt and sizes[p.deployment] > 1 and not p.place.is_with(d.place)
        for finding in _gather(_of_a_pair(p, d)):
            if may_be_alternatives and finding.severity == "error":
                finding = Finding("warning", finding.kind, finding.where, f"if run with {p.where}: {finding.message}")
            yield finding
    yield from _gather((*_instances.checks(servers), _ports.clashes(servers), _devices.shared(servers)))
    yield from _own.resize_everywhere(servers)


def _merged(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """What several servers have in common is said once."""
    places: dict[Finding, dict[str, None]] = {}
    for finding in sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)):
        places.setdefault(placed(finding, ""), {})[finding.where] = None
    return tuple(placed(finding, ", ".join(where)) for finding, where in places.items())


def _amount(name: str, value: Any, what: str, unit: str) -> float:
    is_a_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_a_number or not 1e-3 <= value <= 1e6:
        raise PlanError(
            f"{name}={_values.brief(value)} is not {what}", f"give {unit}, from 0.001 to 1000000", field=name
        )
    return float(value)


def check(
    deployment: Deployment,
    model: Model | Checkpoint | None = None,
    *,
    tokens: int = 4096,
    link_gbps: float = 200,
    memory_gib: float | None = None,
) -> Report:
    """Find the mistakes in `deployment`, and cost a request of `tokens` tokens over links of `link_gbps` a rank.

    Without `model`, each server's is the one that was found for it, or that its name implies. Given a device's
    `memory_gib`, it also says whether the weights fit.
    """
    instance("deployment", deployment, Deployment)
    tokens = whole("tokens", tokens, 1, MAX_TOKENS)
    link_gbps = _amount("link_gbps", link_gbps, "a link's speed", "Gbit/s")
    if memory_gib is not None:
        memory_gib = _amount("memory_gib", memory_gib, "a device's memory", "GiB")
    if model is not None and not isinstance(model, Checkpoint):
        instance("model", model, Model)
    servers = [_models.with_model(server, model) for server in deployment._servers]
    pairs = _pairs.pairs(servers)
    findings = [*deployment._findings, *_models.remarks(servers, is_given=model is not None)]
    findings += _findings(servers, pairs, deployment._device, memory_gib)
    costs = []
    for p, d in pairs:
        try:
            if p.kinds and d.kinds:
                costs.append(cost(p, d, tokens, link_gbps))
                findings += _assumptions(p, d)
        except Unknown:
            continue
        except PlanError as error:
            if all(finding.kind != "impossible" for finding in findings):
                findings.append(d.finding("note", "unresolved", f"no cost was worked out: {error}"))
    return Report(deployment, _merged(findings), tuple(costs))
