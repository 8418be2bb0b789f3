"""A vLLM engine in miniature: the wheel's own scheduler, cache planner and connector factory, around a toy model.

The toy writes a number into every cell that depends on the layer, the head and all tokens so far. Before each
forward it asserts that the cells it would attend to hold theirs, so a request that finishes had the right cache.
"""

import dataclasses
import hashlib
import inspect
import itertools
import json
import pickle
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace

import torch
import torch.distributed as dist

from eeexec.groups import Group
from tests.vllm import official
from tests.vllm.formats import FORMATS, layer
from tests.vllm.servers import TO_PREFILL, transfer_config
from tests.vllm.states import STATES

MAX_TOKENS, BLOCKS, WINDOW = 256, 200, 33
_ids = itertools.count()


class Settings(SimpleNamespace):
    """What is not set is off."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


def vllm(module):
    return import_module(f"vllm.{module}")


def configure(role, tp=1, pp=1, dcp=1, interleave=1, block_size=16, heads=4, order="LBNHC", **options):
    prefix_caching, policy = options.pop("prefix_caching", True), options.pop("policy", "recompute")
    lookahead, dp = options.pop("lookahead", 0), options.pop("dp", 1)
    model = {"served_model_name": "toy", "hf_text_config": Settings()} | options.pop("model", {})
    load = Settings(load_format="auto" if "model" in model else "dummy")
    transfer = transfer_config(role, **options) | {"kv_load_failure_policy": policy}
    return Settings(
        kv_transfer_config=vllm("config.kv_transfer").KVTransferConfig(**transfer),
        model_config=Settings(max_model_len=MAX_TOKENS, get_total_num_kv_heads=lambda: heads, **model),
        load_config=load,
        parallel_config=Settings(
            tensor_parallel_size=tp, pipeline_parallel_size=pp, decode_context_parallel_size=dcp,
            prefill_context_parallel_size=1, cp_kv_cache_interleave_size=interleave, data_parallel_size=dp,
            data_parallel_index=0,
        ),
        cache_config=Settings(
            block_size=block_size, cache_dtype="auto", enable_prefix_caching=prefix_caching, num_gpu_blocks=BLOCKS,
            num_gpu_blocks_override=BLOCKS, mamba_cache_mode="align" if prefix_caching else "none",
            get_resolved_kv_cache_layout=lambda: vllm("v1.kv_cache_layout").KVCacheLayout[order],
        ),
        scheduler_config=Settings(
            max_num_seqs=16, max_num_batched_tokens=128, policy="fcfs", watermark=0, prefill_schedule_interval=1,
            enable_chunked_prefill=True, long_prefill_token_threshold=0,
        ),
        compilation_config=Settings(static_forward_context={}),
        ec_manager_config=Settings(get_encoder_cache_manager_obj=lambda: None),
        observability_config=Settings(per_request_spec_decode_metrics="none"),
        profiler_config=Settings(), aux_output_config=Settings(),
        attention_config=Settings(), device_config=Settings(device_type="cpu"),
        max_concurrent_batches=1, max_in_flight_tokens=128, num_speculative_tokens=0, num_lookahead_tokens=0,
        num_prefill_lookahead_tokens=lookahead, num_hash_lookahead_tokens=0, num_scheduled_spec_tokens=0,
        num_reprefillable_tokens=max(0, lookahead - 1),
    )  # fmt: skip


def has_managers():
    """Since vLLM 0.34, a cache's manager says which tokens it keeps."""
    return hasattr(vllm("v1.kv_cache_interface"), "ManagerConfig")


def cache_of(kind, config):
    """What a layer of that kind asks of vLLM's cache planner."""
    specs, managers = vllm("v1.kv_cache_interface"), vllm("v1.core.single_type_kv_cache_manager")
    cache, tp = config.cache_config, config.parallel_config.tensor_parallel_size
    heads = max(1, config.model_config.get_total_num_kv_heads() // tp)
    page = {"block_size": cache.block_size, "num_kv_heads": heads, "head_size": 2, "dtype": torch.float32}
    if kind in FORMATS:
        return format_cache(FORMATS[kind], cache.block_size)
    if kind in STATES:
        shapes = STATES[kind].shapes(tp)
        state = {"shapes": shapes, "dtypes": (torch.float32,) * len(shapes)}
        state["block_size"] = cache.block_size if cache.enable_prefix_caching else MAX_TOKENS
        state["page_size_padded"] = cache.block_size * heads * 16
        if not has_managers():
            return specs.MambaSpec(**state, mamba_cache_mode=cache.mamba_cache_mode)
        spec = specs.MambaSpec(**state)
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=cache.enable_prefix_caching)
    is_mla = kind.endswith("mla")
    if is_mla:
        page |= {"num_kv_heads": 1, "max_tp_shards": 1}
    if has_managers():
        spec = (specs.MLAAttentionSpec if is_mla else specs.AttentionSpec)(**page)
        if kind.startswith("sliding"):
            return managers.SlidingWindowManager.layer_config(spec, sliding_window=WINDOW)
        return managers.FullAttentionManager.layer_config(spec)
    if kind == "sliding":
        return specs.SlidingWindowSpec(**page, sliding_window=WINDOW)
    return (specs.MLAAttentionSpec if is_mla else specs.FullAttentionSpec)(**page)


def format_cache(page_format, block_size):
    specs, managers = vllm("v1.kv_cache_interface"), vllm("v1.core.single_type_kv_cache_manager")
    page, window = page_format.spec_fields(block_size), page_format.window
    if not has_managers():
        return specs.SlidingWindowMLASpec(**page, sliding_window=window) if window else specs.MLAAttentionSpec(**page)
    if page_format.ring:
        return managers.CircularBufferManager.layer_config(specs.AttentionSpec(**page))
    if window:
        return managers.SlidingWindowManager.layer_config(specs.MLAAttentionSpec(**page), sliding_window=window)
    return managers.FullAttentionManager.layer_config(specs.MLAAttentionSpec(**page))


def module_of(kind):
    if kind in FORMATS:
        return layer(FORMATS[kind].backend)
    return STATES[kind] if kind in STATES else layer("FLASH_ATTN", is_draft_layer=kind == "draft")


def specs_of(group):
    if has_managers():
        return group.kv_cache_specs
    return getattr(group.kv_cache_spec, "kv_cache_specs", dict.fromkeys(group.layer_names, group.kv_cache_spec))


def cells(tokens, number, head):
    sums = itertools.accumulate(tokens, lambda total, token: (total * 31 + token) % 65_521)
    return torch.tensor(list(sums)) * 128.0 + number * 8 + head + 1


class Rank:
    def __init__(self, config, cache_config, rank, kinds):
        self.config, self.cache_config, self.kinds = config, cache_config, kinds
        self.stage, self.tp_rank = divmod(rank, config.parallel_config.tensor_parallel_size)
        self.memory = torch.zeros(cache_config.kv_cache_tensors[0].size, dtype=torch.int8)
        self.tensors, self.places = {}, {}
        for table, group in enumerate(cache_config.kv_cache_groups):
            self.places |= {name: (table, spec) for name, spec in specs_of(group).items()}
        for tensor in cache_config.kv_cache_tensors:
            spec, order = self.places[tensor.layers[0]][1], config.cache_config.get_resolved_kv_cache_layout()
            views = vllm("v1.kv_cache_interface").create_kv_cache_views(self.memory, spec, BLOCKS, order, tensor)
            self.tensors.update(zip(tensor.layers, views, strict=True))
        mine = {name for group in cache_config.kv_cache_groups for name in group.layer_names}
        self.tensors = {name: view for name, view in self.tensors.items() if name in mine}  # 0.33 lists other stages'.
        factory = vllm("distributed.kv_transfer.kv_connector.factory")
        role = factory.KVConnectorRole.WORKER
        self.connector = factory.KVConnectorFactory.create_connector(config, role, cache_config)

    def register(self, store):
        parallel = self.config.parallel_config
        for axis, other, rank, size in (
            ("tp", self.stage, self.tp_rank, parallel.tensor_parallel_size),
            ("pp", self.tp_rank, self.stage, parallel.pipeline_parallel_size),
            ("pcp", 0, 0, 1),
        ):
            group = Group(store, f"{axis}{other}", rank, size).process_group if size > 1 else None
            setattr(official.groups, axis, SimpleNamespace(world_size=size, rank_in_group=rank, cpu_group=group))
        self.connector.register_kv_caches(self.tensors)

    def zero(self, blocks):
        for name, tensor in self.tensors.items():
            if self.kinds[int(name.split(".")[2])] not in STATES:
                tensor[blocks] = 0

    def forward(self, tokens, start, stop, tables):
        parallel = self.config.parallel_config
        tp, dcp = parallel.tensor_parallel_size, parallel.decode_context_parallel_size
        for name, tensor in self.tensors.items():
            number, (table, spec) = int(name.split(".")[2]), self.places[name]
            table, size = torch.tensor(tables[table]), spec.block_size
            kind = self.kinds[number]
            if kind in FORMATS:
                FORMATS[kind].forward(tensor, table, cells(tokens, number, 0), start, stop)
                continue
            if kind in STATES:
                elements = STATES[kind].elements(tp, self.tp_rank)
                states, values = tensor.view(torch.float32)[:, 0, 0, : len(elements)], cells(tokens, number, 0)
                assert not start or (states[table[(start - 1) // size]] == values[start - 1] + elements).all(), name
                states[table[(stop - 1) // size]] = values[stop - 1] + elements
                continue
            if kind == "draft" and not self.config.kv_transfer_config.get_from_extra_config("draft", True):
                continue
            stripe = parallel.cp_kv_cache_interleave_size
            at = torch.arange(max(0, start + 1 - (WINDOW if kind.startswith("sliding") else MAX_TOKENS)), stop)
            at = at[at // stripe % dcp == self.tp_rank % dcp]
            local, old = at // (stripe * dcp) * stripe + at % stripe, at < start
            blocks, offsets = table[local // size], local % size
            assert not tensor[blocks.unique()].isnan().any(), f"{name}: a kernel reads whole blocks"
            first = self.tp_rank * (spec.max_tp_shards or self.config.model_config.get_total_num_kv_heads()) // tp
            for head in range(spec.num_kv_heads):
                values = cells(tokens, number, first + head)[at, None]
                assert (tensor[blocks[old], head, offsets[old]] == values[old]).all(), f"{name}, head {first + head}"
                tensor[blocks[~old], head, offsets[~old]] = values[~old]

    def exchange(self, step):
        """What vLLM's model runners do with a connector after each forward."""
        self.connector.bind_connector_metadata(pickle.loads(pickle.dumps(step.kv_connector_metadata)))
        self.connector.start_load_kv(None)
        self.connector.wait_for_save()
        results = dataclasses.asdict(self.connector.get_transfer_results(step.finished_req_ids))
        results["kv_connector_stats"] = pickle.loads(pickle.dumps(self.connector.get_kv_connector_stats()))
        invalid = self.connector.get_block_ids_with_load_errors()
        self.connector.clear_connector_metadata()
        return vllm("v1.outputs").KVConnectorOutput(**results, invalid_block_ids=invalid)


class Engine:
    """`kinds` names each layer's cache. `computed` counts, by request, the prompt tokens that the toy ran."""

    def __init__(self, role, kinds=("full",) * 4, **options):
        self.config = config = configure(role, **options)
        planning, utils = vllm("v1.core.kv_cache_planning"), vllm("v1.core.kv_cache_utils")
        tp, pp = config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size
        named = [(f"model.layers.{n}.attn", cache_of(kind, config)) for n, kind in enumerate(kinds)]
        config.compilation_config.static_forward_context = {
            name: module_of(kind) for (name, _), kind in zip(named, kinds, strict=True)
        }
        specs = [dict(named[len(named) * s // pp : len(named) * (s + 1) // pp]) for s in range(pp) for _ in range(tp)]
        groups = planning.get_global_kv_cache_groups(config, specs)
        caches = planning.get_kv_cache_configs(config, specs, [1 << 30] * len(specs), groups)
        self.ranks = [Rank(config, cache, rank, kinds) for rank, cache in enumerate(caches)]
        with ThreadPoolExecutor(len(caches)) as pool:
            list(pool.map(Rank.register, self.ranks, itertools.repeat(dist.HashStore())))
        cache = utils.generate_scheduler_kv_cache_config(caches)
        sizes = utils.resolve_kv_cache_block_sizes(cache, config)
        if has_managers():
            cache.hash_block_size = sizes[1]
            cache.cache_hit_alignment_tokens = utils.resolve_cache_hit_alignment_tokens(cache, config, *sizes)
        scheduler = vllm("v1.core.sched.scheduler").Scheduler
        self.scheduler = scheduler(config, cache, Grammars(), block_size=sizes[0], hash_block_size=sizes[1])
        self.shake_hands()
        self._aggregator = vllm("distributed.kv_transfer.kv_connector.utils").KVOutputAggregator(len(caches))
        utils.init_none_hash(_sha256)
        self._hasher = utils.get_request_block_hasher(sizes[1], _sha256, 0)
        self.computed, self.params = Counter(), {}
        self.stats = self.scheduler.connector.build_kv_connector_stats()  # the workers'

    def shake_hands(self):
        told = {(rank.stage, rank.tp_rank): rank.connector.get_handshake_metadata() for rank in self.ranks}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(pickle.loads(pickle.dumps(told)))

    def sleep(self):
        assert self.scheduler.reset_prefix_cache(reset_connector=True)
        for rank in self.ranks:
            rank.connector.unregister_kv_caches()
            rank.memory.zero_()

    def wake(self):
        for rank in self.ranks:
            rank.connector.restore_kv_caches()
        self.shake_hands()

    def close(self):
        for rank in self.ranks:
            rank.connector.shutdown()

    def add(self, prompt, params=None, max_tokens=3, logprobs=False, request_id=None, **fields):
        sampling = Settings(
            max_tokens=max_tokens, min_tokens=0, stop_token_ids_set=(), skip_reading_prefix_cache=logprobs
        )
        sampling.extra_args = {"kv_transfer_params": json.loads(json.dumps(params))}
        request = vllm("v1.request").Request(
            request_id or f"r{next(_ids)}", list(prompt), sampling, None, block_hasher=self._hasher, **fields
        )
        self.scheduler.add_request(request)
        if request.abort_immediately:
            self.abort(request)
        return request

    def add_samples(self, n, prompt, params, **fields):
        """As vLLM's front end passes on a request with `n`."""
        parent = f"r{next(_ids)}"
        return [self.add(prompt, params, request_id=f"{index}_{parent}", **fields) for index in range(n)]

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, type(request.status).FINISHED_ABORTED)

    def step(self):
        step, sampled = self.scheduler.schedule(), {}
        for rank in self.ranks if step.new_block_ids_to_zero else ():
            rank.zero(step.new_block_ids_to_zero)
        for request_id, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            start, stop = request.num_computed_tokens - count, request.num_computed_tokens
            tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
            for rank in self.ranks:
                rank.forward(request.all_token_ids, start, stop, tables)
            self.computed[request] += max(0, min(stop, request.num_prompt_tokens) - start)
            sampled[request_id] = [7] * (stop == request.num_tokens)
        make = vllm("v1.outputs").ModelRunnerOutput
        rows = {"req_ids": list(sampled), "sampled_token_ids": list(sampled.values())}
        if "req_id_to_index" in inspect.signature(make).parameters:
            rows["req_id_to_index"] = dict(zip(sampled, itertools.count()))
        output = self._aggregator.aggregate([make(**rows, kv_connector_output=r.exchange(step)) for r in self.ranks])
        if output.kv_connector_output.kv_connector_stats:
            self.stats.aggregate(output.kv_connector_output.kv_connector_stats)
        for outputs in self.scheduler.update_from_output(step, output).values():
            self.params |= {out.request_id: getattr(out, "kv_transfer_params", None) for out in outputs.outputs}

    def run(self, until=None):
        """Step until every request has ended and every block is free, or `until()`."""
        deadline = time.monotonic() + 60
        while not (until() if until else not self.scheduler.has_requests()):
            assert time.monotonic() < deadline, f"still has {self.scheduler.requests}"
            self.step()
            time.sleep(0.002)
        assert until or not self.used

    @property
    def used(self):
        return self.scheduler.kv_cache_manager.usage

    def offer(self, prompt, **fields):
        """What a proxy gets from prefill. The blocks are held when it returns."""
        request = self.add(prompt, TO_PREFILL, 1, **fields)
        self.run(request.is_finished)
        self.step()
        return self.params[request.request_id]

    def serve(self, prompt, params=None, **fields):
        """The number of prompt tokens that it computed."""
        request = self.add(prompt, params, **fields)
        self.run()
        assert request.status.name == "FINISHED_LENGTH_CAPPED"
        return self.computed[request]


class Grammars(Settings):
    def accept_tokens(self, *_):
        return True


def _sha256(value):
    return hashlib.sha256(repr(value).encode()).digest()
