"""What `EEPLAN=kv` makes of a `--kv-transfer-config`, in the wheels' own class."""

import pytest

from eeexec.frameworks.vllm import connector
from eeexec.frameworks.vllm._parts import PARTS
from tests.vllm import official
from tests.vllm.engine import vllm

pytestmark = [pytest.mark.interface, pytest.mark.parametrize("wheel", official.VERSIONS, indirect=True)]


@pytest.fixture
def configure(wheel, monkeypatch):
    config_class = vllm("config.kv_transfer").KVTransferConfig
    monkeypatch.setattr(config_class, "__post_init__", config_class.__post_init__)
    for patch in PARTS["kv"]:
        patch.apply(vllm(patch.module.removeprefix("vllm.")))
    return lambda **fields: config_class(**{"kv_role": "kv_both"} | fields)


@pytest.mark.parametrize(
    ("name", "given", "transport"),
    [("NixlConnector", {}, "nixl"), ("NixlConnector", {"transport": "torch"}, "torch"), ("EeplanConnector", {}, None)],
)
def test_the_name_gets_our_connector(configure, name, given, transport):
    config = configure(kv_connector=name, kv_connector_extra_config=dict(given))
    factory = vllm("distributed.kv_transfer.kv_connector.factory").KVConnectorFactory
    assert factory.get_connector_class(config) is connector.EeplanConnector
    assert config.get_from_extra_config("transport", None) == transport


def test_other_connectors_stay(configure):
    assert configure(kv_connector="LMCacheConnectorV1").kv_connector == "LMCacheConnectorV1"
    assert configure(kv_connector="NixlConnector", kv_connector_module_path="mine").kv_connector == "NixlConnector"


@pytest.mark.parametrize(
    ("sibling", "becomes"), [("EeplanConnector", "NixlConnector"), ("OffloadingConnector", "EeplanConnector")]
)
def test_in_a_multi_connector_nixl_stays_only_beside_ours(configure, sibling, becomes):
    children = [{"kv_connector": "NixlConnector"}, {"kv_connector": sibling}]
    configure(kv_connector="MultiConnector", kv_connector_extra_config={"connectors": children})
    assert configure(**children[0]).kv_connector == becomes
