"""Runs every check on each server and each pair, and gathers the report."""

import itertools
import numbers
import re
import reprlib
from collections.abc import Iterator, Sequence

import attrs

from eeplan._values import instance, whole
from eeplan.deployment import _capacity, _layouts, _ports, _sides
from eeplan.deployment._arguments import brief
from eeplan.deployment._cost import Cost, cost
from eeplan.deployment._finding import SEVERITIES, Finding, Unknown
from eeplan.deployment._read import SIDES, Deployment, cache_dtype
from eeplan.deployment._server import Server
from eeplan.deployment._shell import file_name
from eeplan.errors import PlanError
from eeplan.model import Model
from eeplan.views import Record, Shown

MAX_TOKENS = 2**21
MAX_PAIRS = 16

# What a checkpoint's name adds to its family's without changing a shape.
_VARIANT = re.compile(
    r"^meta-|([-_](w\da\d[a-z\d]*+|bf16|fp8|fp4|nvfp4|int[48]|awq|gptq|dynamic|instruct|thinking|chat|base|17b|16e|v0\.1"
    r"|\d{4}))+$"
)
_PLACE = ("host", "address", "port", "headless", "node", "dp_rank", "dp_start", "dp_local")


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
        counts = [sum(finding.severity == severity for finding in self.findings) for severity in SEVERITIES]
        open_ = any(f.kind == "unresolved" and f.severity == "warning" for f in self.findings)
        text = ", ".join(f"{n} {severity}{'s' * (n != 1)}" for severity, n in zip(SEVERITIES, counts, strict=True))
        return text + "; some checks did not run" * open_

    def _headline(self) -> str:
        return "\n".join([*map(str, self.costs), self._counts()])

    def __str__(self) -> str:
        lines = [": ".join(filter(None, (f.severity, f.where, f.message))) for f in self.findings]
        return "\n\n".join(
            filter(None, (str(self.deployment), "\n".join(lines), *map(str, self.costs), self._counts()))
        )

    def __repr__(self) -> str:
        return f"<Report of {self._counts()}>"


def _preset(server: Server) -> str | None:
    """The preset that the served model is named after."""
    name = file_name(server.get("model") or "").lower()[:200]
    return next((found for found in (name, _VARIANT.sub("", name)) if found in Model.presets()), None)


def _model(deployment: Deployment, model: Model | None) -> tuple[Model | None, list[Finding]]:
    if model is not None:
        return instance("model", model, Model), []
    names = {_preset(server) for server in deployment._servers}
    if len(names) == 1 and (name := names.pop()):
        message = f"the model is taken to be the preset {name}, from its name; --model gives another"
        return Model.preset(name, dtype=deployment.cache_dtype), [Finding("note", "unresolved", "", message)]
    served = brief(", ".join(dict.fromkeys(server.get("model") or "none" for server in deployment._servers)))
    message = f"the model ({served}) is not one known preset, so the checks that need it did not run; "
    return None, [Finding("warning", "unresolved", "", message + "pass --model with its config.json or a preset")]


def _distinct(servers: Sequence[Server]) -> list[Server]:
    """One of each set of launches that differ only in where they run, such as the ranks of one instance."""
    first: dict[object, Server] = {}
    for server in servers:
        settings = tuple(item for item in server.settings if item[0] not in _PLACE and not item[0].endswith("_port"))
        first.setdefault((server.framework, server.role, settings), server)
    return list(first.values())


def _assumptions(p: Server, d: Server) -> Iterator[Finding]:
    """What the cost takes for granted."""
    hybrid = "state" in p.kinds
    for server in (p, d):
        if hybrid or not (server.gives("block_size") or server.framework == "vllm-ascend"):
            who = (
                "the framework may raise it for a hybrid model" if hybrid else "an attention back end may pick another"
            )
            message = f"descriptors and prefix hits are for {server.flag('block_size')}; {who}"
            yield server.finding("note", "unresolved", message)
    stored = p.model.groups[0].parts[0].dtype
    wanted = cache_dtype(p)
    if wanted != "auto" and not stored.startswith(re.sub("_.*", "", wanted).replace("fp8", "float8")):
        yield p.finding("note", "unresolved", f"sizes are for a cache of {stored}, not {brief(wanted)}")


def _checks(
    servers: Sequence[Server], pairs: Sequence[tuple[Server, Server]], device: str | None
) -> Iterator[Iterator[Finding]]:
    yield _sides.both_present(servers)
    for s in _distinct(servers):
        yield from (_layouts.sizes(s), _layouts.layer_split(s), _layouts.refused(s))
        yield from (_sides.has_rules(s), _sides.kept_block_size(s))
        yield from (_sides.declared_size(s, servers, side, size) for side in SIDES for size in ("tp", "dp", "pp"))
        if not _layouts.fault(s):
            yield from (_capacity.regions(s), _capacity.mc2_mask(s, device), _capacity.mc2_capacity(s, device))
            yield _capacity.expert_slots(s)
    for p, d in pairs:
        yield from (_sides.same_connector(p, d), _sides.same_model(p, d), _sides.same_dtype(p, d))
        yield from (_sides.known_blocks(p, d), _sides.declared_split(p, d), _layouts.refused(p, d))
    yield _ports.clashes(servers)


def _gather(checks: Iterator[Iterator[Finding]]) -> Iterator[Finding]:
    for found in checks:
        try:
            yield from found
        except (Unknown, PlanError):  # A value is unknown, or a layout impossible: another finding says so.
            continue


def _merged(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """What several servers have in common is said once."""
    places: dict[Finding, dict[str, None]] = {}
    for finding in sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)):
        places.setdefault(attrs.evolve(finding, where=""), {})[finding.where] = None
    return tuple(attrs.evolve(finding, where=", ".join(where)) for finding, where in places.items())


def check(deployment: Deployment, model: Model | None = None, *, tokens: int = 4096, link_gbps: float = 200) -> Report:
    """Find the mistakes in `deployment`, and cost a request of `tokens` tokens over links of `link_gbps` a rank.

    Without `model`, the preset that the scripts name is used, if there is one.
    """
    instance("deployment", deployment, Deployment)
    tokens = whole("tokens", tokens, 1, MAX_TOKENS)
    if isinstance(link_gbps, bool) or not isinstance(link_gbps, numbers.Real) or not 1e-3 <= float(link_gbps) <= 1e6:
        raise PlanError(
            f"link_gbps={reprlib.repr(link_gbps)} is not a link's speed",
            "give Gbit/s, from 0.001 to 1000000",
            field="link_gbps",
        )
    model, findings = _model(deployment, model)
    servers = [attrs.evolve(server, given_model=model) for server in deployment._servers]
    pairs = list(itertools.product(*(_distinct([s for s in servers if s.role == side]) for side in SIDES)))
    if len(pairs) > MAX_PAIRS:
        raise PlanError(
            f"the scripts make {len(pairs)} different pairs of sides", f"pass at most {MAX_PAIRS} at a time"
        )
    findings = [*deployment._findings, *findings, *_gather(_checks(servers, pairs, deployment._device))]
    costs = []
    if model and model.unmodelled:
        message = f"the model has {brief(model.unmodelled)}, which eeplan does not model, so its cache was not checked"
        findings.append(Finding("warning", "unresolved", "", message))
    for p, d in pairs if model and not model.unmodelled else ():
        try:
            costs.append(cost(p, d, tokens, float(link_gbps)))
            findings += _assumptions(p, d)
        except Unknown:
            continue
        except PlanError as error:
            if all(finding.kind != "impossible" for finding in findings):
                findings.append(d.finding("note", "unresolved", f"no cost was worked out: {error}"))
    return Report(deployment, _merged(findings), tuple(costs))
