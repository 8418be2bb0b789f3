"""Which connectors take a layout as one side, whatever the other side is."""

from eeplan.deployment import _layouts
from eeplan.deployment._arguments import Setting
from eeplan.deployment._flags import ASCEND_CONNECTORS, OPTIONS, OWN_CONNECTOR
from eeplan.deployment._server import Server
from eeplan.layout import Layout
from eeplan.model import Model

_CONNECTORS = {
    "vllm": ("NixlConnector", OWN_CONNECTOR),
    "vllm-ascend": ASCEND_CONNECTORS,
    "sglang": ("mooncake", "nixl"),
}


def accepting(model: Model, layout: Layout, role: str, *, dp: int = 1, ep: int = 1) -> tuple[str, ...]:
    """The connectors of `layout.convention` that no rule about one server refuses. Raises for an impossible layout."""
    framework = layout.convention
    values = {"tp": layout.tp, "pp": layout.pp, "pcp": layout.pcp, "dcp": layout.dcp, "dp": dp, "interleave": 128}
    if framework == "sglang":
        values |= {"tp": layout.tp * dp * layout.pcp, "attention_dp": dp, "ep": ep, "role": role}
    else:
        values |= {"expert_parallel": ep > 1, "role": "kv_producer" if role == "prefill" else "kv_consumer"}
    names = []
    for name in _CONNECTORS[framework]:
        given = values | {"connector": name}
        settings = tuple((k, Setting(given.get(k, o.default), k, k in given)) for k, o in OPTIONS[framework].items())
        server = Server(framework, settings, "", 0, True, role, model)
        server.layout()
        if not _layouts._broken(server):
            names.append(name)
    return tuple(names)
