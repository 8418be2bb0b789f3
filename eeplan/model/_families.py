"""What each family of models caches, by its `model_type` less any "_text".

A reader yields a config's cache groups. Most only put their family's keys into the usual words. Groups that share a
name are numbered later, and `per_layer_config` is applied earlier, so a reader need think of neither.
"""

from collections.abc import Callable

from eeplan._values import instance, whole
from eeplan.errors import PlanError
from eeplan.model import _caches as caches
from eeplan.model._caches import Groups
from eeplan.model._config import TextConfig, Unmodelled
from eeplan.model._layer_kinds import LayerKinds, full_every, pattern
from eeplan.model._model import CacheGroup, Part

Reader = Callable[[TextConfig], Groups]


def usual(config: TextConfig) -> Groups:
    """Attention, Mamba or a gated delta net in each layer, and DeepSeek's indexer beside MLA."""
    kinds = LayerKinds(config)
    if set(kinds["state"]) & {*kinds["full"], *kinds["sliding"]} and config.family not in READERS:
        raise Unmodelled("attention and an unknown state in one layer")
    yield from caches.attention(config, kinds)
    if kinds["state"]:
        yield from caches.recurrent(config, kinds["state"])
    if kinds["indexed"] and not config.get("index_head_dim"):
        raise Unmodelled("indexed_attention layers with no index_head_dim")
    if config.get("index_head_dim", "index_topk"):
        if not config.get("kv_lora_rank") or len(kinds["full"]) < len(config.layers):
            raise Unmodelled("a sparse-attention indexer over layers that are not all MLA")
        yield from caches.indexer(config, kinds["full"])


def _bailing_hybrid(config: TextConfig) -> Groups:
    period = config.number("layer_group_size")
    types = full_every(config, period, "linear_attention")
    if config.depth % period and config.get("layer_types") is None:
        raise Unmodelled("layers after its last whole layer_group_size, on whose kind the frameworks disagree")
    config = config.defaulting(
        layer_types=types,
        linear_num_heads=config.query_heads(),
        linear_head_dim=config.get("head_dim"),
        linear_conv_kernel_dim=config.number("short_conv_kernel_size"),
    )
    return _kimi_linear(config)


def _compression_ratios(config: TextConfig) -> list[tuple[int, bool]]:
    """For each layer of DeepSeek-V4: its tokens to a compressed cell or else 0, and whether it has an indexer."""
    sparse = "compressed_sparse_attention"
    heavy = "heavily_compressed_attention"
    config = config.unnesting("compress_rates", compress_rate_csa=sparse, compress_rate_hca=heavy)
    by_type: dict[object, tuple[int, bool]] = {
        "sliding_attention": (0, False),
        sparse: (config.number("compress_rate_csa", default=4), True),
        heavy: (config.number("compress_rate_hca", default=128), False),
    }
    known = by_type | {0: by_type["sliding_attention"], 4: by_type[sparse], 128: by_type[heavy]}
    entries = config.per_layer("layer_types", "compress_ratios")
    if entries is None or not known.keys() >= set(entries):
        raise Unmodelled("compress_ratios that are missing, or other than DeepSeek-V4's 0, 4 and 128")
    return [known[entry] for entry in entries] + [known[0]] * config.drafts


def _deepseek_v4(config: TextConfig) -> Groups:
    """A window in every layer, and in most a compressed cache with the last inputs of its compressor."""

    def compressor(name: str, layers: list[int], size: int, ratio: int, *, overlaps: bool) -> CacheGroup:
        cells = 2 if overlaps else 1  # how many cells each token adds to
        parts = [Part("input", cells * size, "float32"), Part("gate", cells * size, "float32")]
        return CacheGroup(name, layers, 1, parts, kind="sliding", window=cells * ratio)

    ratios = _compression_ratios(config)
    size = config.number("head_dim")
    cell = config.cells.shared_key_and_value(size, config.number("qk_rope_head_dim", default=size // 8, least=0))
    config.ignore("index_head_dim", "index_topk", "index_n_heads")
    window = config.number("sliding_window", "window_size")
    yield CacheGroup("sliding", config.layers, 1, cell, kind="sliding", window=window)
    for ratio, is_indexed in sorted({ratios[layer] for layer in config.layers} - {(0, False)}):
        layers = [layer for layer in config.layers if ratios[layer] == (ratio, is_indexed)]
        yield CacheGroup("attention", layers, 1, cell, tokens_per_cell=ratio)
        yield compressor("compressor", layers, size, ratio, overlaps=is_indexed)
        if is_indexed:
            key_size = config.number("index_head_dim")
            key = config.cells.indexer_key(key_size, scales_8_bits=True)
            yield CacheGroup("indexer", layers, 1, key, follows="attention", tokens_per_cell=ratio)
            yield compressor("indexer_compressor", layers, key_size, ratio, overlaps=True)


def _dory(config: TextConfig) -> Groups:
    first = config.number("n_input_layers", least=0)
    count = config.number(
        "n_recurrent_layers", default=config.depth - first - config.number("n_output_layers", least=0)
    )
    passes = config.number("n_recurrent_loops")
    if config.get("recurrent_kv_cache_mode") == "last_loop":
        passes = 1
    return caches.looped(usual(config), range(first, first + count), passes)


def _dots3_note(config: TextConfig) -> Groups:
    """MLA with an indexer, and windows of a wider MLA."""
    full = [layer for layer in range(config.depth) if layer < 2 or layer % 4 == 1]
    if config.get("use_sliding_window") is False:
        full = list(range(config.depth))
    config = config.defaulting(
        layer_types=pattern(config, full, "indexed_attention", "sliding_attention"),
        sliding_window=config.number("sliding_window_size", default=512),
    )
    kinds = LayerKinds(config, drafts="sliding_attention")
    is_saved_by_transformers = "per_layer_config" in config.values
    is_indexed = config.get("use_dsa")
    windows = config
    if not is_saved_by_transformers:
        rope = config.number("swa_head_dim", default=256) - config.number("swa_qk_nope_head_dim", default=192)
        windows = config.overriding(
            kv_lora_rank=config.number("swa_kv_lora_rank", default=1024),
            qk_rope_head_dim=config.number("swa_qk_rope_head_dim", default=rope, least=0),
        )
        is_indexed = is_indexed is not False
    config.ignore(*(key for key in map(str, config.values) if key.startswith("swa_")))
    yield from caches.attention(config, kinds, windows=windows)
    if is_indexed is None:
        yield from caches.indexer(config, kinds["indexed"])
    else:
        yield from caches.indexer(config, kinds["full"] if is_indexed else [])


def _falcon_h1(config: TextConfig) -> Groups:
    channels = config.number("mamba_d_ssm", default=config.hidden_size() * config.number("mamba_expand", default=2))
    config.ignore("ssm_in_multiplier", "ssm_out_multiplier", "ssm_multipliers")
    head_size = channels // config.number("mamba_n_heads")
    return usual(config.overriding(layer_types=["hybrid"] * config.depth, mamba_d_head=head_size))


def _gemma3n(config: TextConfig) -> Groups:
    return caches.only(range(config.depth - config.number("num_kv_shared_layers", default=0)), usual(config))


def _gemma4(config: TextConfig) -> Groups:
    """Its full layers have their own heads, which transformers saves in `per_layer_config` instead."""
    types = config.per_layer("layer_types") or full_every(config, 6, "sliding_attention")
    config = config.overriding(layer_types=[*types[:-1], "full_attention"])
    size = config.number("global_head_dim", default=512)
    heads = config.get("num_global_key_value_heads")
    full = config
    if "per_layer_config" not in config.values:
        full = config.overriding(head_dim=size, num_key_value_heads=heads if config.get("attention_k_eq_v") else None)
    owners = range(config.depth - config.number("num_kv_shared_layers", default=0))
    return caches.only(owners, caches.attention(full, LayerKinds(config), windows=config))


def _glm5_next(config: TextConfig) -> Groups:
    config = config.defaulting(layer_types=full_every(config, 4, "linear_attention"))
    yield from _kimi_linear(config)
    config.ignore("index_kpool_always_select_tail", "index_kpool_compress")
    tail = [Part(name, config.number("index_head_dim"), config.cells.compute) for name in ("key", "gate")]
    yield from caches.indexer(config, LayerKinds(config)["full"], pool=config.number("index_kpool"), tail=tail)


def _hrm(config: TextConfig) -> Groups:
    """transformers counts each pass through the stack as layers of its own, and a checkpoint does not."""
    if config.get("num_layers_per_stack"):
        return usual(config)
    passes = config.number("H_cycles") * (config.number("L_cycles") + 1)
    return caches.looped(usual(config), range(config.depth), passes)


def _hy_v4(config: TextConfig) -> Groups:
    return usual(config.defaulting(index_topk_freq=4))


def _inkling(config: TextConfig) -> Groups:
    types = pattern(config, range(5, config.depth, 6), "hybrid", "hybrid_sliding")
    if config.get("local_layer_ids") is not None:
        types = pattern(config, config.numbers("local_layer_ids"), "hybrid_sliding", "hybrid")
    local_drafts = config.numbers("mtp_local_layer_ids")
    draft_types = ["hybrid_sliding" if layer in local_drafts else "hybrid" for layer in range(config.drafts)]
    config = config.defaulting(layer_types=types, mtp_layer_types=draft_types)
    config = config.overriding(sliding_window=config.get("sliding_window_size"))
    drafter = config.overriding(
        sliding_window=config.get("mtp_local_extent"),
        swa_num_key_value_heads=config.get("mtp_swa_num_key_value_heads"),
        swa_head_dim=config.get("mtp_swa_head_dim"),
    )
    config = config.unnesting(
        "loop_config",
        loop_layer_index_start="core_start",
        loop_layer_index_end="core_end",
        loop_num_passes="num_passes",
    )
    main = caches.only(range(config.depth), _inkling_layers(config))
    if config.get("loop_num_passes") or config.family == "inkling2_loop":
        loop = range(config.number("loop_layer_index_start"), config.number("loop_layer_index_end"))
        main = caches.looped(main, loop, config.number("loop_num_passes"))
    yield from main
    yield from caches.only(range(config.depth, config.depth + config.drafts), _inkling_layers(drafter))


def _inkling_layers(config: TextConfig) -> Groups:
    """Four short convolutions beside each layer's attention. vLLM shards them all by KV head."""
    kinds = LayerKinds(config)
    windows = _sliding_sizes(config)
    yield from caches.attention(config, kinds, windows=windows)
    if config.get("use_sconv") is False:
        config.ignore("sconv_kernel_size", "conv_kernel_size")
        return
    past = config.number("sconv_kernel_size", "conv_kernel_size", least=2) - 1
    for sizes, layers in ((config, kinds["full"]), (windows, kinds["sliding"])):
        heads = caches.kv_heads(sizes)
        if config.hidden_size() % heads:
            raise Unmodelled(f"convolutions over a hidden_size that its {heads} KV heads do not divide")
        channels = {
            "conv_key": caches.head_size(sizes),
            "conv_value": sizes.number("v_head_dim", default=caches.head_size(sizes)),
            "conv_attention": config.hidden_size() // heads,
            "conv_mlp": config.hidden_size() // heads,
        }
        parts = [Part(name, count * past, config.cells.compute) for name, count in channels.items()]
        yield from caches.state(layers, heads, parts)


def _sliding_sizes(config: TextConfig) -> TextConfig:
    """The sizes of the sliding layers, where "swa_" keys give them their own."""
    config.ignore("swa_num_attention_heads", "swa_rope_theta")
    return config.overriding(
        num_key_value_heads=config.get("swa_num_key_value_heads"),
        head_dim=config.get("swa_head_dim"),
        v_head_dim=config.get("swa_v_head_dim"),
    )


def _kimi_linear(config: TextConfig) -> Groups:
    config = config.unnesting("linear_attn_config", kda_layers="kda_layers")
    if config.get("layer_types") is None:
        if not config.get("kda_layers"):
            raise Unmodelled("delta-attention layers that neither layer_types nor kda_layers lists")
        linear = [number - 1 for number in config.numbers("kda_layers")]  # It counts from 1.
        config = config.overriding(layer_types=pattern(config, linear, "linear_attention", "full_attention"))
    kinds = LayerKinds(config)
    yield from caches.attention(config, kinds)
    yield from caches.delta_attention(config, kinds["state"])


def _kolibri1_1(config: TextConfig) -> Groups:
    """Its indexer reads the attention cache, and keeps none."""
    config.ignore(*(key for key in map(str, config.values) if key.startswith("index_")))
    if config.get("kv_source_layers") is None:
        raise Unmodelled("layers that share a cache, with no kv_source_layers to say which")
    return caches.only(_own_sources(config), caches.attention(config, LayerKinds(config)))


def _own_sources(config: TextConfig) -> list[int]:
    """The layers that read their own cache."""
    sources = config.per_layer("kv_source_layers") or ()
    return [layer for layer in config.layers if layer >= len(sources) or sources[layer] == layer]


def _lfm(config: TextConfig) -> Groups:
    """Layers with a convolution alone, which shards by channel."""
    if config.get("full_attn_idxs") is not None:
        types = pattern(config, config.numbers("full_attn_idxs"), "full_attention", "conv")
        config = config.defaulting(layer_types=types)
    config.ignore("conv_bias", "conv_dim", "conv_dim_out", "conv_use_xavier_init")
    kinds = LayerKinds(config)
    yield from caches.attention(config, kinds)
    conv = Part("conv", config.number("conv_L_cache", least=2) - 1, config.cells.compute)
    yield from caches.state(kinds["state"], config.hidden_size(), [conv])


def _longcat_flash(config: TextConfig) -> Groups:
    """Two attention blocks in each main layer."""
    return caches.looped(usual(config), range(config.depth), 2)


def _mimo_v2(config: TextConfig) -> Groups:
    if is_local := config.per_layer("hybrid_layer_pattern"):
        config = config.defaulting(layer_types=["sliding_attention" if it else "full_attention" for it in is_local])
    full = [0, *range(5, config.depth, 6)]
    config = config.defaulting(layer_types=pattern(config, full, "full_attention", "sliding_attention"))
    if earlier_tokens := config.number("sliding_window_size", default=0):
        config = config.overriding(sliding_window=earlier_tokens + 1)
    config.ignore("hybrid_block_size")
    windows = _sliding_sizes(config.defaulting(swa_num_key_value_heads=2 * caches.kv_heads(config)))
    return caches.attention(config, LayerKinds(config, drafts="sliding_attention"), windows=windows)


def _minimax(config: TextConfig) -> Groups:
    """Lightning attention keeps a square state for each query head."""
    kinds = LayerKinds(config.defaulting(layer_types=config.get("attn_type_list") or full_every(config, 2, "mamba", 0)))
    config.ignore("linear_attn_alpha_factor", "linear_attn_beta_factor")
    yield from caches.attention(config, kinds)
    square = Part("state", caches.head_size(config) ** 2, config.cells.compute)
    yield from caches.state(kinds["state"], config.query_heads(), [square])


def _minimax_m3(config: TextConfig) -> Groups:
    config = config.unnesting(
        "sparse_attention_config",
        index_head_dim="sparse_index_dim",
        sparse_layers="sparse_attention_freq",
        keys_only="sparse_disable_index_value",
    )
    if is_sparse := config.per_layer("sparse_layers"):
        config = config.defaulting(layer_types=["indexed_attention" if it else "full_attention" for it in is_sparse])
    config.ignore("index_block_size", "index_topk_blocks", "index_local_blocks")
    kinds = LayerKinds(config, drafts="indexed_attention")
    keys_only = config.per_layer("keys_only") or ()
    if not all(keys_only[layer] for layer in kinds["indexed"] if layer < len(keys_only)):
        raise Unmodelled("an indexer that keeps values too (sparse_disable_index_value)")
    yield from caches.attention(config, kinds)
    yield from caches.indexer(config, kinds["indexed"])


def _mistral_large4(config: TextConfig) -> Groups:
    """Some layers have no rope, and some read another's latent but keep an indexer of their own."""
    period = config.number("no_rope_layer_interval", default=4)
    has_rope = config.per_layer("no_rope_layers") or [(layer + 1) % period for layer in range(config.depth)]
    without = {layer for layer, rope in enumerate(has_rope) if not rope}
    owners = set(_own_sources(config))
    kinds = LayerKinds(config)
    yield from caches.only(owners - without, caches.attention(config, kinds))
    yield from caches.only(owners & without, caches.attention(config.overriding(qk_rope_head_dim=0), kinds))
    yield from caches.indexer(config, kinds["full"])


def _modernbert(config: TextConfig) -> Groups:
    types = full_every(config, config.number("global_attn_every_n_layers", default=3), "sliding_attention", 0)
    return usual(config.defaulting(layer_types=types).overriding(sliding_window=config.number("local_attention") // 2))


def _qwen4(config: TextConfig) -> Groups:
    """A gated delta net, attention with a pooled indexer, and in a few layers a convolution over n-grams."""
    config = config.defaulting(full_attention_interval=4, index_head_dim=config.get("indexer_head_dim"))
    kinds = LayerKinds(config)
    compute = config.cells.compute
    yield from caches.attention(config, kinds)
    yield from caches.recurrent(config, kinds["state"])
    if size := config.number("index_head_dim", default=0):
        tail = [Part("key", size, compute), Part("rope", 2 * _rotary_size(config), compute)]
        yield from caches.indexer(config, kinds["full"], pool=config.number("indexer_compress_ratio"), tail=tail)
    if layers := [layer for layer in config.layers if layer + 1 in config.numbers("ple_layer_ids")]:
        ngram = config.number("ngram_size", least=2)
        past = (config.number("ple_conv_kernel_size", least=2) - 1) * ngram
        conv = Part("conv", config.number("hc_count") * config.hidden_size() * past, compute)
        yield from caches.state(layers, 1, [conv, Part("token_ids", ngram - 1, "int64")], "state_ngram")


def _rotary_size(config: TextConfig) -> int:
    rope = instance("rope_parameters", config.get("rope_parameters") or {}, dict)
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    if not isinstance(share, int | float) or not 0 < share <= 1:
        raise PlanError(f"partial_rotary_factor={share!r} is not a share", "use a number above 0, up to 1")
    return whole("the rotary size", int(caches.head_size(config) * share), 1)


def _step5(config: TextConfig) -> Groups:
    if config.get("sparse_config"):
        raise Unmodelled("the block summaries of its sparse_config")
    return usual(config)


def _zamba(config: TextConfig) -> Groups:
    """Mamba in every layer, and in some attention too, over an input twice as wide."""
    if config.get("layer_types", "layers_block_type") is None:
        raise Unmodelled("hybrid layers, with no layers_block_type to say which")
    width = config.number("attention_hidden_size", default=2 * config.hidden_size())
    config.ignore("hybrid_layer_ids")
    config = config.overriding(head_dim=config.number("attention_head_dim", default=width // config.query_heads()))
    if config.family == "zamba2":
        heads = config.number("n_mamba_heads")
        config = config.overriding(
            mamba_n_groups=config.number("mamba_ngroups"),
            mamba_n_heads=heads,
            mamba_d_head=config.hidden_size() * config.number("mamba_expand") // heads,
        )
    return usual(config)


def _zaya(config: TextConfig) -> Groups:
    """Queries and keys pass through two convolutions, and half of each value comes from the token before."""
    if config.get("zaya_layers", "activation_func", "ffn_hidden_size"):
        raise Unmodelled("a config in its older form, which counts attention and experts as layers of their own")
    kinds = LayerKinds(config.defaulting(layer_types=["hybrid"] * config.depth))
    yield from caches.attention(config, kinds)
    heads = caches.kv_heads(config)
    size = caches.head_size(config)
    past = config.number("cca_time0") + config.number("cca_time1") - 2
    conv = Part("conv", (config.query_heads() + heads) * size * past, config.cells.compute)
    yield from caches.state(kinds["state"], 1, [conv, Part("value", heads * size // 2, config.cells.compute)])


READERS: dict[str, Reader] = {
    "bailing_hybrid": _bailing_hybrid,
    **dict.fromkeys(("deepseek_v4", "deepseek_ref"), _deepseek_v4),
    "dory": _dory,
    "dots3_note": _dots3_note,
    "falcon_h1": _falcon_h1,
    "gemma3n": _gemma3n,
    **dict.fromkeys(("gemma4", "gemma4_unified", "diffusion_gemma"), _gemma4),
    "glm5_next": _glm5_next,
    "hrm": _hrm,
    **dict.fromkeys(("hy_v4", "hy_v4_vl"), _hy_v4),
    **dict.fromkeys(("inkling", "inkling_model", "inkling_mm_model"), _inkling),
    **dict.fromkeys(("inkling2", "inkling2_model", "inkling2_loop"), _inkling),
    "kimi_linear": _kimi_linear,
    "kolibri1_1": _kolibri1_1,
    **dict.fromkeys(("lfm2", "lfm2_moe", "lfm3"), _lfm),
    "longcat_flash": _longcat_flash,
    **dict.fromkeys(("mimo_v2", "mimo_v2_flash"), _mimo_v2),
    **dict.fromkeys(("minimax", "minimax_m1", "minimax_text_01"), _minimax),
    **dict.fromkeys(("minimax_m3", "minimax_m3_vl"), _minimax_m3),
    "mistral_large4": _mistral_large4,
    "modernbert-decoder": _modernbert,
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), _qwen4),
    "step5": _step5,
    **dict.fromkeys(("zamba", "zamba2"), _zamba),
    "zaya": _zaya,
}

# Families whose code shapes the cache in a way that no key shows, and that no reader knows.
REFUSED = {
    "cpmant": "a learned prompt in its cache",
    "rwkv": "an RWKV state",
    "xlstm": "an xLSTM state",
}
