"""Launch scripts for tests."""

import json

from eeplan import Model, deployment
from eeplan.deployment import _shell
from eeplan.deployment._launch import Script

NIXL, PULL = "NixlConnector", "MooncakeConnectorV1"


def size(flags, name):
    words = flags.split()
    return int(words[words.index(name) + 1]) if name in words else 1


def pair(prefill="", decode="", connector=NIXL, extra=None, **config):
    """Two servers on two machines. Text before a `:` in either side's flags is its environment."""
    lines = []
    if extra is None and connector.startswith("Mooncake"):
        sides = {"prefill": prefill, "decode": decode}
        extra = {side: {f"{n}_size": size(f, f"-{n}") for n in ("tp", "dp", "pp")} for side, f in sides.items()}
    for host, side, role, text in ((1, "prefill", "kv_producer", prefill), (2, "decode", "kv_consumer", decode)):
        environment, _, flags = text.rpartition(" : ")
        environment += f" VLLM_NIXL_SIDE_CHANNEL_HOST=192.0.2.{host}" if connector.startswith("Nixl") else ""
        if connector == "sglang":
            launch = f"sglang serve --model-path m --disaggregation-mode {side}"
        else:
            kv = {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": extra or {}} | config
            launch = f"vllm serve m --kv-transfer-config '{json.dumps(kv)}'"
        lines.append(f"{environment} {launch} --host 192.0.2.{host} {flags} &\n")
    return "".join(lines)


def report(text, model="qwen3-30b-a3b", **options):
    scripts = text if isinstance(text, dict) else {"run.sh": text}
    model = Model.preset(model) if isinstance(model, str) else model
    return deployment.check(deployment.read_scripts(scripts, **options), model)


def said(text, model="qwen3-30b-a3b", severity="error", **options):
    return [f.message for f in report(text, model, **options).findings if f.severity == severity]


def only(text, model="qwen3-30b-a3b", severity="error", **options):
    (message,) = said(text, model, severity, **options)
    return message


def launches(text):
    """What the shell reader alone finds."""
    return _shell.read(Script("run.sh", text), _shell.Files({}), _shell.Given()).launches
