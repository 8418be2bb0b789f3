"""The network, under the name of the architecture in `TOY_ARCHITECTURE`. It replaces the attention back end too."""

import os

import torch
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.model_executor import model_runner as runner_module
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_parallel

from .caches import caches

WRONG = 0


class Backend(AttentionBackend):
    def __init__(self, model_runner, **_):
        self.runner = model_runner
        self.token_to_kv_pool = model_runner.token_to_kv_pool
        self.req_to_token_pool = model_runner.req_to_token_pool

    def init_forward_metadata(self, forward_batch):
        pass


class Network(torch.nn.Module):
    def __init__(self, config, quant_config):
        super().__init__()
        self.config = getattr(config, "text_config", config)
        parallel = get_parallel()
        stage = get_pp_indices(self.config.num_hidden_layers, parallel.pp_rank, parallel.pp_size)
        self.start_layer, self.end_layer = stage

    def is_right(self, row, token, start, stop):
        mine = list(caches(get_attn_backend().runner, range(self.start_layer, self.end_layer), row))
        wrong = [cache.name for cache in mine if not cache.holds(token, start)]
        for cache in mine:
            cache.write(token, start, stop)
        if wrong:
            print(f"toy: {len(wrong)} of {len(mine)} caches are wrong for {start} x token {token}: {wrong}", flush=True)
        return not wrong

    def forward(self, input_ids, positions, forward_batch, pp_proxy_tensors=None, **_):
        parallel = get_parallel()
        counts = forward_batch.extend_seq_lens_cpu if forward_batch.forward_mode.is_extend() else [1] * len(input_ids)
        chunks = input_ids.split(list(counts))
        requests = zip(forward_batch.req_pool_indices.tolist(), chunks, forward_batch.seq_lens.tolist(), strict=True)
        faults = torch.tensor(
            [not self.is_right(row, int(chunk[0]), stop - len(chunk), stop) for row, chunk, stop in requests]
        ).float()
        torch.distributed.all_reduce(faults, group=parallel.attn_tp_group.cpu_group)
        counts = torch.tensor(counts)
        if pp_proxy_tensors is not None:
            faults += pp_proxy_tensors["hidden_states"][counts.cumsum(0) - 1, 0]
        if not parallel.pp_group.is_last_rank:
            return PPProxyTensors({"hidden_states": faults.repeat_interleave(counts)[:, None].repeat(1, 8)})
        answers = torch.stack([chunk[-1] for chunk in chunks]).masked_fill(faults > 0, WRONG)
        return LogitsProcessorOutput(torch.nn.functional.one_hot(answers.long(), self.config.vocab_size).float())


class AnyCacheType:
    """The platform as the pools' configurator sees it. It would refuse an 8-bit cache on a CPU, for want of kernels."""

    def is_cpu(self):
        return False

    def __getattr__(self, name):
        return getattr(current_platform, name)


kv_cache_configurator.current_platform = AnyCacheType()
kv_cache_configurator.is_float4_e2m1fn_x2 = lambda dtype: dtype == torch.float4_e2m1fn_x2
runner_module.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config  # A GPU replicates heads, and pads none.
attention_backend_setup._build_resolved_backend = Backend
EntryClass = type(os.environ["TOY_ARCHITECTURE"], (Network,), {})
