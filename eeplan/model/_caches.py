"""The caches that families are built of. Each function yields the groups of `layers`, and none if there are none."""

from collections.abc import Iterable, Iterator, Sequence

import attrs

from eeplan._values import whole
from eeplan.model._cells import plain_dtype
from eeplan.model._config import TextConfig, Unmodelled
from eeplan.model._layer_kinds import LayerKinds, pattern
from eeplan.model._model import CacheGroup, Part

Groups = Iterator[CacheGroup]

_KV_HEADS = (
    "num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num", "num_attention_groups",
)  # fmt: skip


def attention(config: TextConfig, kinds: LayerKinds, *, windows: TextConfig | None = None) -> Groups:
    """Full, sliding and chunked attention. `windows` has the sizes of the sliding layers, where those differ."""
    if layers := kinds["full"]:
        yield CacheGroup("attention", layers, *_attention_cell(config))
    if layers := kinds["sliding"]:
        window = whole("sliding_window", config.get("sliding_window"), 1)
        yield CacheGroup("sliding", layers, *_attention_cell(windows or config), kind="sliding", window=window)
    if layers := kinds["chunked"]:
        chunk = whole("attention_chunk_size", config.get("attention_chunk_size"), 1)
        yield CacheGroup("chunked", layers, *_attention_cell(config), kind="chunked", window=chunk)


def _attention_cell(config: TextConfig) -> tuple[int, list[Part]]:
    if latent := config.number("kv_lora_rank", default=0):  # MLA: head counts and head_dim do not describe its cache.
        return 1, config.cells.latent(latent, config.number("qk_rope_head_dim", least=0))
    size = head_size(config)
    return kv_heads(config), config.cells.keys_and_values(size, config.number("v_head_dim", default=size))


def kv_heads(config: TextConfig) -> int:
    is_multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    if is_multi_query or config.get("attn_type") == "multiquery_attention":
        return 1
    if config.get("multi_query_attention") is False or config.get(*_KV_HEADS) is None:
        return config.query_heads()
    return config.number(*_KV_HEADS)


def head_size(config: TextConfig) -> int:
    size = config.number("head_dim", "kv_channels", "attention_head_dim", default=0)
    return size or config.hidden_size() // config.query_heads()


def indexer(config: TextConfig, layers: Sequence[int], *, pool: int = 1, tail: Sequence[Part] = ()) -> Groups:
    """A sparse-attention indexer's keys, in the layers that do not reuse another's choice.

    It may keep one key for each `pool` tokens. A ring then holds the `tail` parts of the pool that is still open.
    """
    period = config.number("index_topk_freq", default=1)
    offset = config.number("index_skip_topk_offset", default=2, least=0)
    types = config.per_layer("indexer_types", "index_topk_pattern")
    if not types:  # The first `offset` layers have their own, and then the last of each `period`.
        own = [layer for layer in range(config.depth) if layer < offset or (layer - offset + 1) % period == 0]
        types = tuple(pattern(config, own, "full", "shared"))
    config.ignore("index_head_dim", "index_topk", "index_n_heads", "index_share_for_mtp_iteration")
    if owners := [layer for layer in layers if layer >= config.depth or types[layer] not in ("shared", "S")]:
        is_deepseeks = bool(config.get("kv_lora_rank"))
        key = config.cells.indexer_key(config.number("index_head_dim"), scales_8_bits=is_deepseeks)
        yield CacheGroup("indexer", owners, 1, key, follows="attention", tokens_per_cell=pool)
        if tail:
            yield CacheGroup("indexer_tail", owners, 1, tail, kind="ring", window=pool)


def state(layers: Sequence[int], heads: int, parts: Iterable[Part], name: str = "state") -> Groups:
    if layers:
        yield CacheGroup(name, layers, heads, parts, kind="state", follows=None if name == "state" else "state")


def recurrent(config: TextConfig, layers: Sequence[int], *, dtype: str | None = None) -> Groups:
    """A convolution's last inputs and a recurrent state. Their key side has fewer heads, so it is a group too.

    `dtype` is the state's own, if the config names none.
    """
    if config.get("linear_num_value_heads"):  # a gated delta net, or Kimi's delta attention
        heads = config.number("linear_num_value_heads")
        size = config.number("linear_value_head_dim")
        key_heads = config.number("linear_num_key_heads")
        key_size = config.number("linear_key_head_dim")
    elif key_size := config.number("mamba_d_state", "ssm_state_size", "state_size", default=0):
        if key_heads := config.number("mamba_n_groups", "n_groups", default=0):  # Mamba 2
            heads = config.number("mamba_n_heads", "mamba_num_heads", "num_heads")
            size = config.number("mamba_d_head", "mamba_head_dim", default=0) or config.number("head_dim")
        elif config.family in ("mamba", "falcon_mamba", "jamba", "zamba"):  # Mamba 1 shards by channel.
            heads = config.hidden_size() * config.number("mamba_expand", "expand")
            size = 1
        else:
            raise Unmodelled(f"the state-space layers of {config.name}")
    else:
        raise Unmodelled(f"the recurrent state of {config.name}")
    past = config.number("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", least=2) - 1
    compute = config.cells.compute
    dtype = plain_dtype("mamba_ssm_dtype", config.get("mamba_ssm_dtype", "mamba_ssm_cache_dtype") or dtype or compute)
    yield from state(layers, heads, [Part("conv", size * past, compute), Part("state", size * key_size, dtype)])
    if key_heads:
        parts = [Part(name, key_size * past, compute) for name in ("conv_first", "conv_second")]
        yield from state(layers, key_heads, parts, "state_keys")


def delta_attention(config: TextConfig, layers: Sequence[int]) -> Groups:
    """Kimi's: a gated delta net with as many key heads as value heads, and a float32 state."""
    config = config.unnesting(
        "linear_attn_config",
        linear_num_heads="num_heads",
        linear_head_dim="head_dim",
        linear_conv_kernel_dim="short_conv_kernel_size",
    )
    heads = config.number("linear_num_heads")
    size = config.number("linear_head_dim")
    config = config.overriding(
        linear_num_value_heads=heads, linear_num_key_heads=heads, linear_value_head_dim=size, linear_key_head_dim=size
    )
    return recurrent(config, layers, dtype="float32")


def only(layers: Iterable[int], groups: Iterable[CacheGroup]) -> Groups:
    """`groups` in `layers` alone. The others own no such cache: they read an earlier layer's."""
    owners = set(layers)
    for group in groups:
        if kept := owners.intersection(group.layers):
            yield attrs.evolve(group, layers=kept)


def looped(groups: Iterable[CacheGroup], layers: range, passes: int) -> Groups:
    """`groups`, and a further set for each further pass that the model makes through `layers`."""
    groups = list(groups)
    yield from groups
    for _ in range(1, whole("the number of passes", passes, 1, 64)):
        yield from only(layers, groups)
