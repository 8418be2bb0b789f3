"""Which connectors take a layout as one side, whatever the other side is."""

from eeplan.deployment import _capacity
from eeplan.deployment._arguments import Setting
from eeplan.deployment._flags import ASCEND_CONNECTORS, OPTIONS, OWN_CONNECTOR
from eeplan.deployment._refusals import broken
from eeplan.deployment._releases import RELEASES, Releases
from eeplan.deployment._server import Server
from eeplan.errors import PlanError
from eeplan.layout import Layout
from eeplan.model import Model

_CONNECTORS = {
    "vllm": ("NixlConnector", OWN_CONNECTOR),
    "vllm-ascend": ASCEND_CONNECTORS,
    "sglang": ("mooncake", "nixl"),
}
_DEFAULTS = {
    framework: {name: Setting(option.default, option.spellings.split()[0]) for name, option in options.items()}
    for framework, options in OPTIONS.items()
}


def accepting(model: Model, layout: Layout, role: str, *, dp: int = 1, ep: int = 1) -> tuple[str, ...]:
    """The connectors of `layout.convention`'s newest release that no rule about one server refuses.

    Raises for a layout that is impossible, or that the framework refuses with any connector or none.
    """
    framework = layout.convention
    values = {"tp": layout.tp, "pp": layout.pp, "pcp": layout.pcp, "dcp": layout.dcp, "role": role}
    if framework == "sglang":
        values |= {"tp": layout.tp * dp * layout.pcp, "attention_dp": dp, "ep": ep}
    else:
        kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
        values |= {"dp": dp, "expert_parallel": ep > 1, "role": kv_role}
    defaults = _DEFAULTS[framework]
    settings = defaults | {name: defaults[name]._replace(value=value, given=True) for name, value in values.items()}
    server = Server(
        framework=framework,
        releases=Releases(RELEASES[framework][-1:]),
        settings=tuple(settings.items()),
        role=role,
        given_model=model,
    )
    server.layout()
    for finding in _capacity.expert_slots(server):
        if finding.severity == "error":
            raise PlanError(finding.message, field="ep")
    names = []
    for name in _CONNECTORS[framework]:
        rules = [rule for rule in broken(server.replace("connector", name)) if not rule.may_pass]
        for rule in rules:
            if rule.source.connectors is None:
                raise PlanError(f"{framework} needs {rule.needs}", field=rule.blames.split()[0])
        if not rules:
            names.append(name)
    return tuple(names)
