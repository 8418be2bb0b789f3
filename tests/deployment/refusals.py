"""A small case for each row of the table of refusals, and how to follow a cure."""

import re
from typing import NamedTuple

from eeplan import Model
from eeplan.deployment._releases import RELEASES
from tests.deployment.scripts import NIXL, PULL, pair

GQA, MLA, STATE, SPARSE = "qwen3-30b-a3b", "deepseek-v3", "qwen3-next-80b-a3b", "deepseek-v3.2"
DENSE, WIDE, WINDOWS, MLA_STATE = "llama-3.1-70b", "minimax-m2", "gpt-oss-120b", "kimi-k3"
MAMBA_1 = Model.from_hf_config(
    {"model_type": "mamba", "num_hidden_layers": 2, "hidden_size": 64, "expand": 2, "state_size": 16, "conv_kernel": 4}
)
LAYERWISE, HYBRID, V2 = "MooncakeLayerwiseConnector", "MooncakeHybridConnector", "MooncakeConnectorV2"
PUSH, MOONCAKE, SGLANG = "NixlPushConnector", "MooncakeConnector", "sglang"
OWN = {"connector": "EeplanConnector", "kv_connector_module_path": "eeexec.frameworks.vllm.connector"}
OLD, NEW = 0, -1


class Case(NamedTuple):
    """Each side's text is its flags and variables, mixed. The last of a name holds."""

    connector: str
    model: str | Model
    prefill: str
    decode: str
    needs: str
    release: int = NEW

    @property
    def device(self):
        return "a3" if self.connector in (PULL, LAYERWISE, HYBRID, V2) else None

    @property
    def versions(self):
        return {framework: releases[self.release] for framework, releases in RELEASES.items()}

    @property
    def text(self):
        variable = r"(?<!\S)[A-Z_0-9]+=\S*"
        sides = [
            f"{' '.join(re.findall(variable, s))} : {re.sub(variable, '', s)}" for s in (self.prefill, self.decode)
        ]
        return pair(*sides, **OWN) if self.connector == OWN["connector"] else pair(*sides, self.connector)

    def following(self, cure, where):
        """With the first value that the cure names, on the side that it names or else where it was found."""
        cure = re.sub(r" or \d+|, another on each server| on each, and no rank", "", cure)
        cure = re.sub(" RANKS?", " 1", cure)
        what, side = re.fullmatch(r"(.*?)(?: on (prefill|decode))?", cure).groups()
        if inside := re.fullmatch(r"(no )?([\w.]+)(?:=(\S+))? in (\S+)", what):
            what = f"{inside[4]}.{inside[2]} {inside[3] or 'null'}"
        changed = {}
        for name in [side] if side else re.findall(r"\((\w+)\)", where):
            flags = getattr(self, name)
            if what.startswith("no "):
                assert what[3:] in flags
                changed[name] = re.sub(rf"{what[3:]}(=\S+| [^-\s]\S*)?(?!\S)", "", flags)
            else:
                changed[name] = f"{flags} {what}"
        assert changed
        return self._replace(**changed)


KV, MORE = "--kv-transfer-config", "--additional-config"
EXTRA = f"{KV}.kv_connector_extra_config"
BOTH, TWO_WAY = f"{KV}.kv_role kv_both", f"{EXTRA}.bidirectional_kv_xfer true"
BLOCKS = "--cp-kv-cache-interleave-size 128"
PLAIN = "--no-enable-prefix-caching --no-enable-chunked-prefill"
DS = "VLLM_SSM_CONV_STATE_LAYOUT=DS"
EAGLE = "-sc.method eagle3 -sc.model a"
RANK, EXTERNAL, HYBRID_LB = "--data-parallel-rank", "--data-parallel-external-lb", "--data-parallel-hybrid-lb"
EPLB = "-tp 2 -ep --enable-eplb"
ELASTIC = f"{EPLB} --enable-elastic-ep"
PD = "--disaggregation"
JOINS = "--elastic-ep-backend mooncake --elastic-ep-join-mode scale"
GROWS = "--tp 4 --attn-dp-size 4 --elastic-ep-backend mooncake --max-ep-size 8 --moe-a2a-backend nixl"

# fmt: off
_ASCEND = [
    *((connector, *case) for connector in (PULL, HYBRID) for case in [
        (MLA, "-tp 2", "-tp 4", "at least decode's"),
        (GQA, "", "-pp 2", "no pipeline stages"),
        (MLA, f"-pp 2 -pcp 2 {BLOCKS}", "", "pp or pcp"),
        (MLA, f"-pcp 2 {BLOCKS}", f"-pcp 2 {BLOCKS}", "decode to have no pcp"),
    ]),
    (LAYERWISE, GQA, "-tp 2", "-tp 4", "a multiple of decode's"),
    (PULL, MLA, "-tp 2 -dcp 2", "", "whole blocks", OLD),
    (PULL, MLA, "-tp 2 -dcp 2 --cp-kv-cache-interleave-size 1", "", "whole blocks"),
    (PULL, STATE, "", f"{KV}.kv_load_failure_policy recompute", "no recomputing"),
    (PULL, GQA, BOTH, "", "kv_producer on prefill"),
    (PULL, MLA, "-tp 2", f"-tp 2 -dcp 2 {BLOCKS}", "pcp x dcp", OLD),
    (PULL, MLA_STATE, "-tp 6 -dcp 3", "-tp 6 -dcp 2", "one side's cp"),
    (PULL, MLA_STATE, "-tp 3", "-tp 2", "for a recurrent state"),
    (PULL, MLA, "", f"--block-size 48 {PLAIN}", "one block size to divide"),
    (PULL, MLA, f"-tp 2 -dcp 2 --block-size 64 {PLAIN}", "-tp 2 -dcp 2", "each prefill block"),
    (PULL, MLA, f"-tp 2 --block-size 64 {PLAIN}", "-tp 2 -dcp 2", "if only decode has dcp"),
    (LAYERWISE, MLA, "", "-pcp 2", "no pcp"),
    (LAYERWISE, MLA, "", "-tp 2", "as many copies"),
    (LAYERWISE, MLA_STATE, "-tp 2", "-tp 4 -dcp 2", "for a recurrent state"),
    (LAYERWISE, MLA, "-tp 2", "-tp 2 -dcp 2", "decode's dcp"),
    (LAYERWISE, MLA, "", f"--block-size 64 {PLAIN}", "a multiple of prefill's"),
    (HYBRID, MLA, "-tp 2 -dcp 2", "", "no dcp"),
    (HYBRID, MLA, f"-pcp 2 {BLOCKS}", "", "no pcp", OLD),
    (HYBRID, STATE, "-tp 2", "", "equal tp"),
    (V2, GQA, BOTH, "", "kv_producer on prefill"),
    (V2, WIDE, "-tp 16", "-tp 24", "one tp to divide"),
    (V2, GQA, f"{EXTRA}.kv_lease_duration 5", "", "a lease"),
    (PULL, SPARSE, "-tp 4 -dcp 2", "", "sparse"),
    (LAYERWISE, MLA, "", "-pp 2 -sc.method mtp", "with MTP", OLD),
    (LAYERWISE, GQA, f"{BOTH} {MORE}.recompute_scheduler_enable true", "", "the recompute scheduler"),
    (PULL, GQA, f"{MORE}.enable_balance_scheduling true", "", "no balance scheduling"),
    (PULL, DENSE, "VLLM_ASCEND_ENABLE_FLASHCOMM1=1", "", "more than one tp rank", OLD),
    (PULL, GQA, "-tp 2 VLLM_ASCEND_ENABLE_FLASHCOMM1=1", "", "expert parallelism for FlashComm", OLD),
    (PULL, MLA, "", f"{MORE}.layer_sharding '[\"o_proj\"]'", "sharded layers", OLD),
    (PULL, GQA, f"{MORE}.enable_reduce_sample true", "", "no reduced sampling", OLD),
    (PULL, MLA, f"{MORE}.enable_kv_nz true", "", "the NZ cache"),
    (PULL, MLA, f"-dp 2 {MORE}.finegrained_tp_config.oproj_tensor_parallel_size 2", "", "on decode only"),
    (PULL, MLA, "", f"-dp 4 {MORE}.finegrained_tp_config.oproj_tensor_parallel_size 8", "o_proj's own tp to divide"),
    (PULL, MLA, "", f"-dp 4 {MORE}.finegrained_tp_config.lmhead_tensor_parallel_size 8", "the head's own tp"),
    (PULL, GQA, f"{MORE}.eplb_config.dynamic_eplb true", "", "the variable as well", OLD),
    (PULL, GQA, f"{MORE}.eplb_config.expert_placement_path a.json", "", "for a static placement"),
    (PULL, GQA, f"{EPLB} {MORE}.eplb_config.mode static", "", "for static EPLB"),
    (PULL, GQA, f"{EPLB} --eplb-config.policy best", "", "default or stair"),
    (PULL, GQA, f"{EPLB} --eplb-config.communicator nixl", "", "torch_gloo or hixl"),
    (PULL, GQA, f"{EPLB} --cpu-offload-gb 4", "", "no offloaded weights"),
    (PULL, GQA, ELASTIC, "", "no elastic"),
]

_VLLM = [
    (NIXL, GQA, "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "", "no expandable_segments"),
    (NIXL, WIDE, "-tp 16", "-tp 24", "one tp to divide"),
    (NIXL, GQA, "--block-size 32", "", "a multiple of prefill's"),
    (NIXL, GQA, "-tp 2", "--block-size 32", "if prefill's tp is the larger"),
    (NIXL, GQA, "", f"--block-size 32 {KV}.kv_buffer_device cpu", "in host memory"),
    (NIXL, MLA, "--block-size 16", "--block-size 32 -tp 2 -dcp 2", "equal block sizes under dcp"),
    (NIXL, GQA, "-tp 8", "-tp 2", "number of KV heads"),
    (NIXL, GQA, "--kv-cache-dtype nvfp4", "--kv-cache-dtype nvfp4 -tp 2", "nvfp4"),
    (NIXL, GQA, "", "-pp 2", "no pipeline stages", OLD),
    (NIXL, GQA, "", "-pp 2", "no pipeline stages"),
    (NIXL, GQA, f"-pp 2 {BOTH}", "", "kv_producer for pipeline stages"),
    (NIXL, STATE, f"-pp 2 {DS}", DS, "no pipeline stages with a recurrent state"),
    (NIXL, MLA, "-pp 2", "-tp 2 -dcp 2", "if prefill has pipeline stages"),
    (NIXL, WINDOWS, "-pp 2", "", "sliding windows", OLD),
    (NIXL, GQA, "VLLM_KV_CACHE_LAYOUT=LBHNC", "VLLM_KV_CACHE_LAYOUT=LBNHC", "the same layout"),
    (NIXL, GQA, f"{EXTRA}.transfer_mode shove", "", "pull or push"),
    (NIXL, STATE, DS, "", "the layout DS"),
    (NIXL, MLA, "-pcp 3 -dcp 3", "-tp 2 -dcp 2", "one dcp to divide"),
    (NIXL, MLA_STATE, DS, f"{DS} -tp 2 -dcp 2", "equal dcp"),
    (NIXL, MLA, "-pcp 2", "-tp 2 -dcp 2", "replicates"),
    (NIXL, MLA, "", "-pcp 2", "kv_producer for pcp"),
    (NIXL, MLA, "-tp 2 -pcp 2 -dcp 2", "", "to use both"),
    (NIXL, MLA, f"-pcp 2 {TWO_WAY}", "", "one direction with pcp"),
    (NIXL, MLA, f"-pp 2 {TWO_WAY}", "", "one direction with pipeline stages"),
    (NIXL, GQA, "", "-tp 8 -dcp 2", "an MLA model"),
    (NIXL, MLA, "", "-tp 8 -dcp 2", "span all ranks"),
    (PUSH, MLA, "", "-tp 2 -dcp 2", "no dcp"),
    (NIXL, MLA, f"{EXTRA}.transfer_mode push --enable-sleep-mode", f"{EXTRA}.transfer_mode push", "no sleep mode"),
    (PUSH, GQA, TWO_WAY, "", "in one direction"),
    (PUSH, GQA, "", "--block-size 32", "equal block sizes"),
    (NIXL, MLA, "-sc.method mtp", "", "method on both sides"),
    (NIXL, GQA, EAGLE, f"{EAGLE} -sc.model b", "the same draft model"),
    (NIXL, GQA, EAGLE, f"{EAGLE} -sc.kv_cache_dtype fp8", "type of draft cache"),
    (NIXL, GQA, "--attention-backend FLASHINFER", "--attention-backend FLASH_ATTN", "attention back end"),
    (NIXL, GQA, "", "--disable-hybrid-kv-cache-manager", "or on neither"),
    (MOONCAKE, WIDE, "-tp 16", "-tp 24", "one tp to divide"),
    (MOONCAKE, GQA, f"--enable-sleep-mode {EXTRA}.mooncake_protocol tcp", "", "RDMA for sleep"),
    (OWN["connector"], MAMBA_1, "-tp 2", "", "such as Mamba 1's"),
    *((NIXL, GQA, "", *case) for case in [
        (f"{KV}.kv_role null", "a kv_role"),
        (f"-dp 2 {RANK} 2", "a rank below --data-parallel-size"),
        ("-dp 4 -dpl 2 -dpr 3", "its ranks to be below"),
        ("-dp 2 -dpl 4", "no more local ranks"),
        (f"{RANK} 0", "more than one data-parallel rank"),
        (f"-dp 2 {RANK} 0 -dpl 2", "one local rank"),
        (f"-dp 2 {EXTERNAL}", "a rank for an external"),
        (f"-dp 2 {RANK} 1 --data-parallel-start-rank 1", "one kind of balancer"),
        ("-dp 2 -dpl 1 -dpr 1 --headless --api-server-count 2", "no API servers"),
        ("-dp 2 -dpl 0 --headless", "a rank on a headless node"),
        (f"-dp 4 -dpl 2 --headless {HYBRID_LB}", "no hybrid balancer on"),
        (f"-dp 4 {HYBRID_LB}", "the number of local ranks"),
        ("-tp 4 --nnodes 3", "each node"),
        ("-tp 4 --nnodes 2 --node-rank 2", "a rank below --nnodes"),
        ("-dp 4 --nnodes 2 -dpb ray", "the back end mp"),
        ("-tp 4 --nnodes 2 --distributed-executor-backend ray", "no Ray"),
        ("-tp 2 -ep --eplb-config.num_redundant_experts 2", "EPLB for redundant"),
        ("-tp 2 --enable-eplb", "expert parallelism for EPLB"),
        ("-ep --enable-eplb", "more than one rank"),
        (f"{EPLB} --all2all-backend moonep", "moonep"),
        ("-tp 2 -ep --enable-elastic-ep", "EPLB for --enable-elastic-ep"),
        (f"{ELASTIC} -dp 4 -dpl 2 {HYBRID_LB}", "no hybrid balancer with"),
        (f"{ELASTIC} -dp 4 --elastic-ep-max-dp-size 2", "a largest size"),
        (f"{ELASTIC} -dp 2", "Ray to resize"),
        ("-dp 2 --enable-fault-tolerance", "an external balancer for fault"),
        (f"-dp 2 {RANK} 0 --enable-fault-tolerance --api-server-count 2", "one API server"),
        (f"{EPLB} --eplb-config.communicator pynccl", "another communicator", OLD),
        (f"{ELASTIC} -dp 2 EEPLAN=elastic", "a server for each"),
        (f"{ELASTIC} -dp 2 {RANK} 0 --enable-fault-tolerance EEPLAN=elastic", "no fault tolerance beside"),
    ]),
    (NIXL, GQA, f"{ELASTIC} -pp 2", "", "no pipeline stages with --enable-elastic-ep"),
    (NIXL, DENSE, "", f"-dp 2 {RANK} 0", "experts for external"),
]

_SGLANG = [
    (GQA, "--page-size 64", "", "equal page sizes"),
    (WINDOWS, "EEPLAN=kv --page-size 16", "EEPLAN=kv --page-size 64", "for a sliding window"),
    (SPARSE, "EEPLAN=kv --page-size 64", "EEPLAN=kv --page-size 32", "that move whole"),
    (WIDE, "--tp 16", "--tp 24", "floor division"),
    (GQA, "--kv-cache-dtype mxfp8", "--kv-cache-dtype mxfp8 --tp 2", "block scales", OLD),
    (GQA, "--kv-cache-dtype nvfp4", "--kv-cache-dtype nvfp4 --tp 2", "block scales"),
    (MLA, "--tp 2 --enable-kv-cache-sharding", "", "if prefill shards"),
    (GQA, "--pp-size 4", "--pp-size 2", "1 or prefill's"),
    (GQA, "", "--tp 2 --attn-cp-size 2", "no attention cp"),
    (GQA, "", "--tp 8 --dcp-size 2", "an MLA model"),
    (MLA, "--tp 2 --attn-cp-size 2", "--tp 2 --dcp-size 2", "no attention cp on prefill"),
    (MLA, "--tp 2 --enable-kv-cache-sharding", "--tp 2 --dcp-size 2", "no sharded cache"),
    (MLA, "--tp 2 --dcp-size 2", "--tp 2", "1 or decode's"),
    (GQA, "", f"{PD}-decode-enable-radix-cache --enable-hisparse", "no radix cache"),
    (GQA, "--pp-size 2", "--pp-size 2 --speculative-algorithm EAGLE", "with speculation on decode"),
    (MLA, "--tp 2 --dcp-size 2 --enable-prefill-cp --cp-strategy zigzag", "", "no dcp with prefill cp"),
    *((GQA, flags, "", *rest) for flags, *rest in [
        (f"{PD}-transfer-backend fake", "a real back end"),
        (f"{PD}-transfer-backend mori SGLANG_DISAGG_STAGING_BUFFER=1", "a staging buffer"),
        ("--pp-size 2 --enable-pd-role-switch", "to switch roles"),
        (f"{PD}-decode-allocation-policy prefill_complete --enable-hisparse", "allocate after prefill"),
        ("--enable-response-store", "no store of responses"),
        ("--enable-watermark", "no watermark"),
        ("--encoder-only", "an encoder"),
        ("--tp 8 --nnodes 3", "each node"),
        ("--tp 2 --dp 2 --nnodes 2", "not replicas"),
        ("--page-size 64 --chunked-prefill-size 1000", "a whole number of pages"),
        ("--tp 8 --ep 2 --moe-dp-size 2", "ep x moe dp"),
        ("--tp 2 --moe-dp-size 2 --pp-size 2", "with moe dp"),
        ("--tp 2 --dp 2 --attn-dp-size 2", "not both"),
        ("--tp 2 --enable-prefill-cp", "a strategy"),
        ("--moe-a2a-backend deepep SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=2048", "at most 1024"),
        ("--tp 2 --enable-eplb", "expert parallelism for EPLB"),
        ("--tp 2 --ep 2 --enable-eplb --expert-distribution-recorder-mode per_pass", "the recorder"),
        ("--ep-dispatch-algorithm static", "choice of replicas"),
        ("--tp 2 --ep 2 --enable-eplb --elastic-ep-backend nixl --eplb-algorithm deepseek", "elasticity-aware"),
        ("--elastic-ep-backend nixl --pp-size 2", "under elastic EP"),
        ("--max-ep-size 8", "an elastic back end"),
        (JOINS, "to be node 1"),
        (JOINS, "the present number of ranks"),
        ("--elastic-ep-initial-size 2", "for a first size"),
        ("--tp 4 --dwdp-size 2", "dwdp to be tp"),
        (f"{GROWS} --elastic-ep-backend nixl", "the back end mooncake"),
        (GROWS, "no disaggregation"),
        (f"{GROWS} --attn-dp-size 1", "attention dp to grow"),
        (GROWS, "a head on each"),
        (f"{GROWS} --attn-dp-size 2", "whole dense layers"),
        (f"{GROWS} --attn-dp-size 2 --attn-cp-size 2", "no attention cp to grow"),
        (f"{GROWS} --moe-dp-size 2", "no moe dp"),
        (f"{GROWS} --tokenizer-worker-num 2", "one tokenizer"),
        (f"{GROWS} --use-ray", "no Ray"),
        (f"{GROWS} --enable-elastic-expert-backup", "no backup"),
        (f"{GROWS} --load-balance-method total_tokens", "dealt in turn"),
        (f"{GROWS} --moe-a2a-backend mooncake", "NIXL's all-to-all", OLD),
        (f"{GROWS} --moe-a2a-backend deepep", "Mooncake's all-to-all"),
        (f"{GROWS} --elastic-ep-initial-size 2", "its first size"),
        (f"{GROWS} {JOINS}", "the first size of the deployment"),
        (f"{GROWS} {JOINS} --elastic-ep-join-rank-offset 8", "room for the ranks", OLD),
    ]),
]
# fmt: on

CASES = [*(Case(*row) for row in [*_ASCEND, *_VLLM]), *(Case(SGLANG, *row) for row in _SGLANG)]
