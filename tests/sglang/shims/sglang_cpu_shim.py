"""An SGLang plugin for the places where 1.0.1 assumes CUDA or its own CPU kernels."""


def register():
    """SGLang calls this in every process."""
    import torch
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.mem_cache.pool_host import common
    from wrapt import register_post_import_hook

    # DP attention pads a batch with this length, and torch_native does not define it.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1

    # torch_native writes a window's keys at the window pool's slots, and reads them at the full pool's.
    def reading_window_slots(attend):
        def call(self, query, output, keys, values, slots, rows, *args, **kwargs):
            if self.use_sliding_window_kv_pool and kwargs["sliding_window_size"] is not None:
                slots = self.token_to_kv_pool.translate_loc_from_full_to_swa(slots[rows].long())
                rows = torch.arange(len(rows))
            return attend(self, query, output, keys, values, slots, rows, *args, **kwargs)

        return call

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(TorchNativeAttnBackend, name, reading_window_slots(getattr(TorchNativeAttnBackend, name)))

    # torch_native reads keys from the cache, so it cannot run MLA's shortcut for a prompt with no prefix.
    def always_absorb(handlers):
        handlers.AttentionBackendRegistry.register("torch_native", lambda *_: handlers.AttnForwardMethod.MLA)

    register_post_import_hook(always_absorb, "sglang.srt.models.deepseek_common.attention_backend_handler")

    # A decode server pins its host pool through the CUDA runtime.
    common._cuda_host_register = lambda *args, **kwargs: None

    # DP attention with expert parallelism falls back to gloo only if a group has no PyNccl
    # communicator at all, and on a CPU it is given a disabled one.
    make_group = GroupCoordinator.__init__

    def make_gloo_group(self, *args, **kwargs):
        make_group(self, *args, **kwargs)
        self.pynccl_comm = None

    GroupCoordinator.__init__ = make_gloo_group

    # EPLB calls these on the device's module, and torch.cpu has neither.
    torch.cpu.is_current_stream_capturing = lambda: False
    torch.cpu.empty_cache = lambda: None

    # Expert parallelism marks other ranks' experts -1, which the torch MoE cannot index:
    # send those tokens to local expert 0 with weight 0.
    moe_forward = fused_moe_native.moe_forward_native

    def forward_local(layer, x, topk_output, config):
        weights, ids, logits = topk_output
        weights, ids = weights * (ids >= 0), ids.clamp(min=0)
        out = torch.zeros_like(x)
        # One choice at a time, because the torch MoE counts an expert only once for each token.
        for weight, expert in zip(weights.split(1, 1), ids.split(1, 1), strict=True):
            out += moe_forward(layer, x, (weight, expert, logits), config)
        return out

    fused_moe_native.moe_forward_native = forward_local
