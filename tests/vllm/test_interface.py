"""The connector against the official wheel's base class, specs and factory."""

import abc
import dataclasses
import inspect
import re
import subprocess
import sys
from types import SimpleNamespace

import attrs
import pytest
import torch

from eeexec.frameworks import InterfaceError
from eeexec.frameworks.vllm import connector
from eeexec.frameworks.vllm._pages import FORMATS, page_views
from eeplan import PlanError
from tests import peers
from tests.vllm import official
from tests.vllm.engine import configure, has_managers, specs_of, vllm
from tests.vllm.formats import layer
from tests.vllm.servers import DECODE_BLOCK, PREFILL_BLOCK

pytestmark = pytest.mark.interface
every_version = pytest.mark.parametrize("wheel", official.VERSIONS, indirect=True)
FIRST = "model.layers.0.attn"


@pytest.fixture
def base(wheel):
    return vllm("distributed.kv_transfer.kv_connector.v1.base")


@every_version
@pytest.mark.parametrize("kind", ["mla", "sliding", "state", "mamba2"])
def test_each_kind_of_cache_moves_in_each_version(pair, kind):
    prefill, decode = pair(("full", kind) * 2, {"block_size": 32}, {"pp": 2})
    for prompt in (range(71), range(66)):
        assert decode.serve(prompt, prefill.offer(prompt)) == 1
        prefill.run()


@every_version
def test_vllms_factory_finds_a_complete_connector(base):
    factory = vllm("distributed.kv_transfer.kv_connector.factory").KVConnectorFactory
    config = configure("kv_both").kv_transfer_config
    found = factory.get_connector_class(config)
    assert found is connector.EeplanConnector
    assert issubclass(found, base.KVConnectorBase_V1) and not inspect.isabstract(found)
    assert factory.supports_hma_config(config) and found.supports_sleep_mode(config)


def test_every_public_method_is_one_of_vllms_hooks(base):
    hooks = {*dir(base.KVConnectorBase_V1), *dir(base.SupportsHMA)}
    assert {name for name in dir(connector.EeplanConnector) if not name.startswith("_")} <= hooks


def changed(base, monkeypatch, without=(), **members):
    kept = {k: v for k, v in vars(base.KVConnectorBase_V1).items() if k not in without and not k.startswith("_abc")}
    monkeypatch.setattr(base, "KVConnectorBase_V1", abc.ABCMeta("KVConnectorBase_V1", (), kept | members))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"without": ["get_transfer_results"]}, "has no get_transfer_results"),
        ({"request_finished": lambda self, request, tables: None}, "request_finished takes request, tables"),
        ({"warm_up": abc.abstractmethod(lambda self: None)}, "must define warm_up"),
        ({"__init__": lambda self, vllm_config, role: None}, "does not take kv_cache_config"),
    ],
)
def test_another_base_class_is_named(base, monkeypatch, change, message):
    changed(base, monkeypatch, **change)
    with pytest.raises(InterfaceError, match=f"{message}.*0.33.0"):
        connector.EeplanConnector  # noqa: B018


def test_without_sleep_hooks_only_a_transport_that_registers_nothing_may_sleep(start, base, monkeypatch):
    (rank,) = start("kv_both", model={"enable_sleep_mode": True}).ranks
    changed(base, monkeypatch, ["unregister_kv_caches", "restore_kv_caches"])
    assert rank.connector._choose_transport("cuda") == "torch"
    rank.connector._options = attrs.evolve(rank.connector._options, transport="nixl")
    with pytest.raises(InterfaceError, match="of a sleep, which nixl must know"):
        rank.register(None)


@pytest.mark.parametrize(
    ("device", "absent", "chosen"),
    [
        ("cuda", [], "nixl"),
        ("cuda", ["nixl"], "mooncake"),
        ("cuda", ["nixl", "mooncake.engine"], "torch"),
        ("npu", [], "mooncake"),
        ("cpu", [], "torch"),
    ],
)
def test_an_accelerator_gets_a_one_sided_engine_that_is_installed(start, monkeypatch, device, absent, chosen):
    (rank,) = start("kv_both").ranks
    for module in ("nixl", "mooncake.engine"):
        monkeypatch.setitem(sys.modules, module, None if module in absent else SimpleNamespace())
    assert rank.connector._choose_transport(device) == chosen


def test_a_host_buffer_is_refused_unless_the_cache_is_on_the_host(start):
    (rank,) = start("kv_both").ranks
    rank.config.kv_transfer_config.kv_buffer_device = "cpu"
    rank.register(None)
    with pytest.raises(PlanError, match='kv_buffer_device="cpu"'):
        rank.connector._choose_transport("cuda")


def respec(rank, **fields):
    group = rank.cache_config.kv_cache_groups[0]
    spec = dataclasses.replace(specs_of(group)[FIRST], **fields)
    if has_managers():
        group.kv_cache_specs[FIRST] = spec
    else:
        group.kv_cache_spec = spec


def rekind(rank, kind, **fields):
    group = rank.cache_config.kv_cache_groups[0]
    if has_managers():
        group.manager_config = getattr(vllm("v1.core.single_type_kv_cache_manager"), f"{kind}Manager").config(**fields)
    else:
        page = {
            name: getattr(group.kv_cache_spec, name) for name in ("block_size", "num_kv_heads", "head_size", "dtype")
        }
        group.kv_cache_spec = getattr(vllm("v1.kv_cache_interface"), f"{kind}Spec")(**page, **fields)


def backend(rank, name, **attributes):
    rank.config.compilation_config.static_forward_context[FIRST] = layer(name, **attributes)


@every_version
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rank: rekind(rank, "ChunkedLocalAttention", attention_chunk_size=8), "--disable-hybrid"),
        (lambda rank: rekind(rank, "SinkFullAttention", sink_len=4), "has a SinkFullAttention"),
        (lambda rank: respec(rank, state_content_bytes=20), "packed FLASH_ATTN pages"),
        (lambda rank: respec(rank, tokens_per_state=5), "5 tokens to a cell"),
        (lambda rank: backend(rank, "ROCM_ATTN"), "has ROCM_ATTN pages"),
        (lambda rank: backend(rank, "CPU_ATTN", isa="amx"), "for amx kernels"),
        (lambda rank: rank.tensors.update({FIRST: (torch.zeros(1), torch.zeros(1))}), "is not one"),
        (lambda rank: delattr(rank.cache_config, "kv_cache_groups"), "no attribute 'kv_cache_groups'"),
    ],
)
def test_a_cache_that_could_be_misread_is_refused(start, spoil, message):
    (rank,) = start("kv_both").ranks
    spoil(rank)
    with pytest.raises(InterfaceError, match=message):
        rank.register(None)


def test_the_back_ends_that_it_accepts_are_the_wheels():
    root = peers.wheel("vllm", official.NEWEST) / "vllm"
    sources = "".join(
        path.read_text() for part in ("v1/attention/backends", "models") for path in root.glob(f"{part}/**/*.py")
    )
    assert [name for name in FORMATS if not re.search(f'(return |backend_name=)"{name}"', sources)] == []


def test_the_back_ends_that_vllm_chooses_on_cuda_are_accepted():
    platform = (peers.wheel("vllm", official.NEWEST) / "vllm/platforms/cuda.py").read_text()
    priorities = platform.partition("def _get_backend_priorities(")[2].partition("\ndef ")[0]
    chosen = set(re.findall(r"AttentionBackendEnum\.(\w+)", priorities))
    assert chosen - FORMATS.keys() == {"TURBOQUANT"}  # the last resort, for its own cache types


def test_without_vllm_the_module_imports_and_the_class_says_what_is_missing():
    code = "import sys; sys.modules['vllm'] = None; import eeexec.frameworks.vllm.connector as c; c.EeplanConnector"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200).stderr
    assert "InterfaceError: eeplan does not know this vllm interface: cannot import" in error


def test_pages_that_are_not_what_their_shape_says():
    spec = SimpleNamespace(state_content_bytes=None, num_head_slots=None, tokens_per_state=1)
    page = torch.arange(4 * 132)  # Four tokens of one head, each cell holding its own offset.
    keys, scales = page_views(FIRST, spec, layer("DEEPSEEK_V32_INDEXER"), page.view(1, 1, 4, 132))
    assert (keys[0, 2, 0].tolist(), scales[0, 2, 0].tolist()) == ([*range(256, 384)], [*range(520, 524)])
    keys, values = page_views(FIRST, spec, layer("CPU_ATTN", isa="vec"), page[:24].view(1, 1, 4, 6))
    assert (keys[0, 2, 0].tolist(), values[0, 2, 0].tolist()) == ([2, 6, 10], [18, 19, 20])


def test_the_nixl_connector_refuses_the_block_sizes_of_the_real_servers(wheel):
    ratio = vllm("distributed.kv_transfer.kv_connector.utils").TransferTopology.block_size_ratio
    with pytest.raises(AssertionError, match="not divisible"):
        ratio(SimpleNamespace(block_size=DECODE_BLOCK), PREFILL_BLOCK)
