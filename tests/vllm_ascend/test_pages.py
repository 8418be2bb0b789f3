"""The connector's reading of caches that vllm-ascend's own code has allocated, proven by moving them.

The specs, back ends and allocation are the wheel's. The layers are stand-ins; `test_engines.py` has real ones.
"""

import contextlib
import dataclasses
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from eeexec.frameworks import InterfaceError
from eeexec.frameworks.vllm import _caches
from eeexec.kv import Receiver, Sender
from eeplan import PlanError, kv
from tests import peers
from tests.peers.partly import stub
from tests.vllm.engine import Settings
from tests.vllm_ascend import toy, wheels

pytestmark = pytest.mark.interface

BLOCKS = 8
TOKENS = 600
HEADS = 4
CHANNELS = [16, 16, 32]  # of a gated delta net's query, key and value
REAL = (
    "vllm.utils.math_utils",
    "vllm.v1.attention.backend",
    "vllm.v1.core.single_type_kv_cache_manager",
    "vllm.v1.kv_cache_interface",
    "vllm.v1.kv_cache_layout",
    "vllm.v1.worker.utils",
    "vllm_ascend.attention.attention_v1",
    "vllm_ascend.attention.indexer",
    "vllm_ascend.attention.mla_v1",
    "vllm_ascend.attention.sfa_v1",
    "vllm_ascend.core.kv_cache_compat",
    "vllm_ascend.core.kv_cache_interface",
    "vllm_ascend.worker.v2.attn_utils",
)
current = SimpleNamespace(config=None)


FAKES = {
    "vllm.config": {
        "get_current_vllm_config": lambda: current.config,
        "get_current_vllm_config_or_none": lambda: current.config,
        "get_layers_from_vllm_config": lambda config, *_: config.compilation_config.static_forward_context,
    },
    "vllm.envs": {"VLLM_KV_CACHE_LAYOUT": None},
    "vllm.model_executor.layers.mamba.mamba_utils": {"is_conv_state_dim_first": lambda: False},
    "vllm.utils.torch_utils": {"get_dtype_size": lambda dtype: dtype.itemsize},
    "vllm.v1.worker.gpu.attn_utils": {"get_shared_kv_cache_layers": lambda config: {}},
    "vllm_ascend.ascend_config": {"KVPPConfig": SimpleNamespace(from_vllm_config=lambda _: SimpleNamespace(size=1))},
    "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake.utils": {"KV_CACHE_BUFFER_ALIGNMENT": 4096},
    "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.layerwise.layerwise_cache_layout": {
        "get_layerwise_reuse_layout": lambda _: None
    },
    "vllm_ascend.models.qwen4_exp.cache_config": {"build_qwen4_kv_cache_layout": lambda *_: None},
    "vllm_ascend.utils": {
        "calc_split_factor": lambda sizes: [sum(sizes) / size for size in sizes],
        "enable_sfa": lambda config: config.is_sparse,
        "get_kv_cache_tensor_layers": lambda tensor: tensor.layers,
        "kv_cache_spec_uses_packed_sfa_main_cache": lambda spec: getattr(spec, "uses_packed_sfa_main_cache", False),
    },
    "vllm_ascend.worker.utils": {"get_single_raw_mla_backing": lambda raw: None},
}


@pytest.fixture(scope="module", autouse=True)
def wheel():
    importer = wheels.importer(peers.versions("vllm-ascend")[-1], REAL, **FAKES)
    with importer.installed(), mock.patch.object(torch, "npu", stub("npu"), create=True):
        yield


def ascend(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"vllm_ascend.{module}"), name)


def made(cls, **attributes):
    """An instance whose constructor, which needs an NPU, has not run."""
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


class QwenGatedDeltaNetAttention(SimpleNamespace):
    pass


@dataclasses.dataclass
class Side:
    """One engine. `kinds` names each layer's cache; `spec` and `impl` change the first layer's."""

    kinds: tuple
    tp: int = 1
    pcp: int = 1
    dcp: int = 1
    block_size: int = 128
    order: str = "LBNHC"
    model_type: str = ""
    dcp_ranks: tuple = ()  # as the dcp group lists them, where it spans pcp and tp
    spec: dict = dataclasses.field(default_factory=dict)
    impl: dict = dataclasses.field(default_factory=dict)

    def config(self):
        layout = import_module("vllm.v1.kv_cache_layout").KVCacheLayout[self.order]
        return Settings(
            is_sparse="sparse" in self.kinds,
            kv_transfer_config=Settings(kv_connector_module_path="eeexec.frameworks.vllm.connector"),
            model_config=Settings(
                served_model_name="toy",
                get_total_num_kv_heads=lambda: HEADS,
                hf_text_config=Settings(model_type=self.model_type),
            ),
            parallel_config=Settings(
                tensor_parallel_size=self.tp,
                pipeline_parallel_size=1,
                prefill_context_parallel_size=self.pcp,
                decode_context_parallel_size=self.dcp,
                cp_kv_cache_interleave_size=self.block_size,
            ),
            cache_config=Settings(kv_cache_layout=self.order, get_resolved_kv_cache_layout=lambda: layout),
            compilation_config=Settings(static_forward_context={}),
        )

    def layer(self, kind, config, is_first):
        """Its module and its spec."""
        changes = self.spec if is_first else {}
        flags = self.impl if is_first else {}
        page = {"block_size": self.block_size, "dtype": torch.bfloat16, "dcp_sharded": self.dcp > 1}
        if kind in ("state", "unknown state"):
            shapes = ((3, sum(CHANNELS) // self.tp), (HEADS // self.tp, 8, 8))
            size = self.layer("full", config, False)[1].page_size_bytes
            spec = import_module("vllm.v1.kv_cache_interface").MambaSpec(
                block_size=self.block_size, shapes=shapes, dtypes=(torch.bfloat16, torch.float32), page_size_padded=size
            )
            module = QwenGatedDeltaNetAttention if kind == "state" else SimpleNamespace
            heads = {"num_k_heads": 2, "head_k_dim": 8, "num_v_heads": HEADS, "head_v_dim": 8}
            backend = import_module("vllm.v1.attention.backend").AttentionBackend
            return module(get_attn_backend=lambda: backend, **heads), spec
        if kind == "indexer":
            spec = ascend("core.kv_cache_interface.AscendSFAIndexerCacheSpec")
            page |= {"num_kv_heads": 1, "head_size": 8, "dtype": torch.int8, "scale_dim": 1}
            backend = ascend("attention.indexer.AscendSFAIndexerBackend")
            return SimpleNamespace(get_attn_backend=lambda: backend), spec(**page | changes, scale_dtype=torch.float16)
        if kind in ("mla", "sparse"):
            name = {"mla": "attention.mla_v1.AscendMLA", "sparse": "attention.sfa_v1.AscendSFA"}[kind]
            flags = dict.fromkeys(("enable_kv_nz", "fa_quant_layer", "use_flashmla"), False) | flags
            sizes = {"kv_lora_rank": 24, "qk_rope_head_dim": 8}
            module = made(ascend("attention.mla_v1.AscendMLAAttention"), **sizes)
            module.impl = made(ascend(f"{name}Impl"), **flags)
            module.get_attn_backend = lambda: ascend(f"{name}Backend")
            spec = ascend("core.kv_cache_interface.AscendMLAAttentionSpec")
            return module, spec(**page | sizes | {"num_kv_heads": 1, "head_size": 32} | changes)
        impl = ascend(f"attention.attention_v1.Ascend{'C8' * (kind == 'c8')}AttentionBackendImpl")
        backend = ascend("attention.attention_v1.AscendAttentionBackend")
        spec = ascend("core.kv_cache_compat.FullAttentionSpec")
        module = SimpleNamespace(impl=made(impl, vllm_config=config), get_attn_backend=lambda: backend)
        return module, spec(**page | {"num_kv_heads": max(1, HEADS // self.tp), "head_size": 8} | changes)

    def allocate(self):
        """A rank's configurations, and the caches that vllm-ascend's runner would register."""
        interface = import_module("vllm.v1.kv_cache_interface")
        managers = import_module("vllm.v1.core.single_type_kv_cache_manager")
        current.config = config = self.config()
        by_manager = {}
        for number, kind in enumerate(self.kinds):
            name = f"model.layers.{number}.attn"
            config.compilation_config.static_forward_context[name], spec = self.layer(kind, config, number == 0)
            manager = managers.MambaManager if kind.endswith("state") else managers.FullAttentionManager
            by_manager.setdefault(manager, {})[name] = manager.layer_config(spec)
        groups = [interface.KVCacheGroup.from_layers(layers) for layers in by_manager.values()]

        size = BLOCKS * max(group.page_size_bytes for group in groups)
        tensors = []
        for group in groups:  # They overlay each other, as vLLM's planner has it.
            offset = 0
            for name, spec in group.kv_cache_specs.items():
                page = spec.page_size_bytes
                tensors.append(interface.KVCacheTensor(size, [name], BLOCKS * page, page, offset))
                offset += BLOCKS * page
        cache_config = interface.KVCacheConfig(BLOCKS, tensors, groups)
        kernel_blocks = [self.block_size if manager is managers.MambaManager else 128 for manager in by_manager]
        allocate = ascend("worker.v2.attn_utils.allocate_kv_cache_main")
        caches = allocate(cache_config, "cpu", config.cache_config.get_resolved_kv_cache_layout(), kernel_blocks)
        return config, cache_config, caches


class Rank:
    def __init__(self, side, number, change=None):
        self.side = side
        config, self.cache_config, self.tensors = side.allocate()
        pcp_rank, tp_rank = divmod(number, side.tp)
        dcp_rank = side.dcp_ranks.index(number) if side.dcp_ranks else number % side.dcp
        self.place = toy.Rank(side.tp, tp_rank, side.dcp, dcp_rank, side.block_size)
        wheels.groups.pp = SimpleNamespace(world_size=1, rank_in_group=0)
        wheels.groups.pcp = SimpleNamespace(world_size=side.pcp, rank_in_group=pcp_rank)
        wheels.groups.tp = SimpleNamespace(world_size=side.tp, rank_in_group=tp_rank)
        wheels.groups.dcp = SimpleNamespace(ranks=side.dcp_ranks)
        if change:
            change(self.tensors, config.compilation_config.static_forward_context)
        self.instance, self.cache = _caches.translate(config, self.cache_config, self.tensors, draft=True)

    def cells(self, table, state_block):
        side = self.side
        for kind, (name, tensors) in zip(side.kinds, sorted(self.tensors.items()), strict=True):
            if kind.endswith("state"):
                yield from toy.gated_delta_net(name, tensors, CHANNELS, self.place, state_block, TOKENS)
                continue
            heads = HEADS if kind == "full" else 1
            heads_first = kind == "full" and side.order == "LBHNC"
            parts = [tensor for tensor in tensors if tensor.numel()]
            yield from toy.attention(name, parts, heads, heads_first, self.place, table, side.block_size, range(TOKENS))


def tables(instance, table, state_block):
    return {group.name: [state_block] if group.kind == "state" else table for group in instance.model.groups}


GQA = ("full", "full")
SPARSE = ("sparse", "indexer", "sparse")
PACKED = {"cache_sparse_sfa_c8": True, "dtype": torch.int8, "head_size": 44}
PAIRS = {
    "keys and values": ({"kinds": GQA, "tp": 2}, {"kinds": GQA, "block_size": 256, "order": "LBHNC"}),
    "heads with replicas, in one pool": (
        {"kinds": GQA, "tp": 8, "dcp": 2},
        {"kinds": GQA, "block_size": 384, "model_type": "glm_moe_dsa"},
    ),
    "MLA": ({"kinds": ("mla",), "tp": 2, "dcp": 2}, {"kinds": ("mla",), "tp": 2, "block_size": 256}),
    "pcp outermost in dcp": (
        {"kinds": ("mla",), "tp": 2, "pcp": 2, "dcp": 4, "dcp_ranks": (0, 1, 2, 3)},
        {"kinds": ("mla",)},
    ),
    "tp outermost in dcp": (
        {"kinds": ("mla",), "tp": 2, "pcp": 2, "dcp": 4, "dcp_ranks": (0, 2, 1, 3)},
        {"kinds": ("mla",)},
    ),
    "sparse": ({"kinds": SPARSE}, {"kinds": SPARSE, "tp": 2, "block_size": 256, "model_type": "glm_moe_dsa"}),
    "packed sparse": ({"kinds": SPARSE, "spec": PACKED, "tp": 2}, {"kinds": SPARSE, "spec": PACKED}),
    "hybrid": ({"kinds": ("full", "state"), "block_size": 256}, {"kinds": ("full", "state"), "tp": 2}),
    "MLA and an unknown state": (
        {"kinds": ("mla", "unknown state")},
        {"kinds": ("mla", "unknown state"), "block_size": 256},
    ),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_every_cell_arrives_where_decodes_kernels_look(pair):
    sides = [Side(**side) for side in PAIRS[pair]]
    prefill, decode = ([Rank(side, number) for number in range(side.tp * side.pcp)] for side in sides)
    source, target = ([5, 1, 3, 0, 6], 7), ([2, 7, 4, 6, 1], 3)
    for rank in prefill:
        toy.write(rank.cells(*source))
    assert not any(toy.holds(rank.cells(*target)) for rank in decode)

    theirs, ours = prefill[0].instance, decode[0].instance
    assert theirs.identity == ours.identity
    routes = kv.plan_routes(ours.model, theirs.layout, ours.layout)
    transfer = routes.bind(range(TOKENS), tables(theirs, *source), tables(ours, *target))
    with contextlib.ExitStack() as ends:
        senders = [ends.enter_context(Sender(rank.cache)) for rank in prefill]
        receivers = [ends.enter_context(Receiver(rank.cache)) for rank in decode]
        handles = [sender.send("request", transfer) for sender in senders]
        addresses = [sender.address for sender in senders]
        handles += [receiver.receive("request", transfer, addresses) for receiver in receivers]
        for handle in handles:
            handle.wait()
    assert all(toy.holds(rank.cells(*target)) for rank in decode)


@pytest.mark.parametrize(
    ("side", "error", "named"),
    [
        ({"kinds": ("c8",)}, InterfaceError, "pages of AscendC8AttentionBackendImpl"),
        ({"kinds": ("mla",), "impl": {"enable_kv_nz": True}}, PlanError, "has enable_kv_nz"),
        ({"kinds": ("mla",), "impl": {"fa_quant_layer": True}}, PlanError, "has fa_quant_layer"),
        ({"kinds": SPARSE, "spec": {"cache_sparse_sfa_turboquant": True}}, PlanError, "turboquant"),
        ({"kinds": ("indexer",), "spec": {"sfa_dcp_replicated_indexer_size": 2}}, PlanError, "indexer that deals"),
        ({"kinds": ("full", "state"), "pcp": 2}, PlanError, "among pcp ranks"),
    ],
)
def test_what_it_cannot_read_is_refused_by_name(side, error, named):
    with pytest.raises(error, match=named):
        Rank(Side(**side), 0)


FIRST, SECOND = "model.layers.0.attn", "model.layers.1.attn"


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        (lambda caches, layers: delattr(layers[FIRST].impl, "enable_kv_nz"), InterfaceError, "enable_kv_nz"),
        (lambda caches, layers: caches.update({FIRST: caches[FIRST] * 2}), InterfaceError, "for latent and rope"),
        (lambda caches, layers: caches.update({FIRST: caches[FIRST][0]}), InterfaceError, "not a tuple"),
        (lambda caches, layers: caches.update({FIRST: caches[SECOND]}), PlanError, "take turns in one buffer"),
    ],
)
def test_caches_that_are_not_as_expected_are_refused(change, error, named):
    with pytest.raises(error, match=named):
        Rank(Side(("mla", "mla")), 0, change)
