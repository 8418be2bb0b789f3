import json

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from eeexec import load_model
from eeplan import CacheGroup, Layout, Model, Part, PlanError, kv
from eeplan.model._presets import PRESETS
from tests.models import tiny

# For each cache group: its kind, its layers with draft ones, its heads, and the bytes of a cell.
MLA = ("full", 62, 1, 1152)
PUBLISHED = {
    "deepseek-v3": [MLA],
    "deepseek-v3.2": [MLA, ("full", 62, 1, 256)],
    "deepseek-v4-flash": [
        ("sliding", 44, 1, 1024),
        *[("full", 21, 1, 1024), ("sliding", 21, 1, 8192), ("full", 21, 1, 256), ("sliding", 21, 1, 2048)],
        *[("full", 20, 1, 1024), ("sliding", 20, 1, 4096)],
    ],
    "gemma-4-26b-a4b": [("full", 5, 2, 2048), ("sliding", 25, 8, 1024)],
    "glm5-next": [
        *[("full", 11, 1, 1024), ("state", 34, 64, 128 * 128 * 4 + 768), ("state", 34, 64, 1536)],
        *[("full", 11, 1, 256), ("ring", 11, 1, 512)],
    ],
    "kimi-k3": [("full", 24, 1, 1152), ("state", 69, 96, 128 * 128 * 4 + 768), ("state", 69, 96, 1536)],
    "longcat-flash": [("full", 28, 1, 1152)] * 2,
    "mimo-v2-flash": [("full", 9, 4, 640), ("sliding", 39, 8, 640)],
    "minimax-m3": [("full", 61, 4, 512), ("full", 58, 1, 256)],
    "glm-5.2": [("full", 79, 1, 1152), ("full", 22, 1, 256)],
    "gpt-oss-120b": [("full", 18, 8, 256), ("sliding", 18, 8, 256)],
    "kimi-k2": [("full", 61, 1, 1152)],
    "llama-3.1-70b": [("full", 80, 8, 512)],
    "llama-4-scout": [("full", 12, 8, 512), ("chunked", 36, 8, 512)],
    "minimax-m2": [("full", 65, 8, 512)],
    "mixtral-8x7b": [("full", 32, 8, 512)],
    "qwen3-235b-a22b": [("full", 94, 4, 512)],
    "qwen3-30b-a3b": [("full", 48, 4, 512)],
    "qwen3-next-80b-a3b": [("full", 12, 2, 1024), ("state", 36, 32, 128 * 131 * 2), ("state", 36, 16, 1536)],
    "qwen3.5-397b-a17b": [("full", 16, 2, 1024), ("state", 45, 64, 128 * 128 * 4 + 768), ("state", 45, 16, 1536)],
}
PLAIN = {"num_hidden_layers": 4, "num_attention_heads": 8, "hidden_size": 512}


def caches(model):
    return [(group.kind, len(group.layers), group.heads, group.cell_bytes) for group in model.groups]


@pytest.mark.parametrize("name", PUBLISHED)
def test_presets_have_the_published_caches_and_plan(name):
    model = Model.preset(name)
    assert caches(model) == PUBLISHED[name]
    routes = kv.plan_routes(model, Layout(tp=4, pp=2, pcp=2), Layout(tp=2), draft=model.draft_layers > 0)
    kv.check(routes.bind(range(300), range(50), range(50)))


def test_published_configs_equal_their_presets(shared):
    paths = [path for path in (shared / "models").rglob("*.json") if path.stem in PRESETS]
    assert len(paths) >= 14
    assert {path.stem: load_model(path) for path in paths} == {path.stem: Model.preset(path.stem) for path in paths}


@pytest.mark.parametrize("family", ["glm5_next", "longcat_flash"])
def test_presets_that_are_the_defaults_of_transformers(family):
    assert Model.from_hf_config(transformers.AutoConfig.for_model(family).to_dict()) == Model.preset(
        family.replace("_", "-")
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [("full", 4, 8, 256)]),
        ({"multi_query": True}, [("full", 4, 1, 256)]),
        ({"attn_config": {"attn_type": "multiquery_attention"}}, [("full", 4, 1, 256)]),
        ({"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 2}, [("full", 4, 2, 256)]),
        ({"multi_query_attention": True, "multi_query_group_num": 2, "kv_channels": 32}, [("full", 4, 2, 128)]),
        ({"torch_dtype": "float32"}, [("full", 4, 8, 512)]),
        ({"sliding_window": 64, "use_sliding_window": False}, [("full", 4, 8, 256)]),
        ({"sliding_window": 64, "model_type": "mistral"}, [("sliding", 4, 8, 256)]),
        ({"sliding_window": 64, "sliding_window_pattern": 4}, [("full", 1, 8, 256), ("sliding", 3, 8, 256)]),
    ],
)
def test_spellings(keys, expected):
    assert caches(Model.from_hf_config(PLAIN | keys)) == expected
    assert caches(Model.from_hf_config({"text_config": PLAIN | keys, "vision_config": {}})) == expected


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gpt2", [("full", 12, 12, 256)]),
        ("falcon", [("full", 32, 1, 256)]),
        ("deepseek_v32", [("full", 61, 1, 1152), ("full", 61, 1, 256)]),
        ("gemma2", [("full", 13, 4, 1024), ("sliding", 13, 4, 1024)]),
        ("mamba2", [("state", 64, 128, 64 * 131 * 2), ("state", 64, 8, 1536)]),
        ("nemotron_h", [("full", 1, 8, 512), ("state", 1, 128, 64 * 128 * 4 + 384), ("state", 1, 8, 1536)]),
    ],
)
def test_configs_from_transformers(family, expected):
    assert caches(Model.from_hf_config(transformers.AutoConfig.for_model(family).to_dict())) == expected


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"compress_ratios": [0, 4, 128, 4]}, "compress_ratios"),
        (PRESETS["deepseek-v4-flash"] | {"compress_ratios": [2] * 43}, "compress_ratios"),
        (PRESETS["deepseek-v4-flash"] | {"kv_source_layer_ids": [2]}, "kv_source_layer_ids"),
        (PRESETS["kimi-k3"] | {"index_head_dim": 128}, "index_head_dim"),
        (PRESETS["kimi-k3"] | {"linear_num_heads": None}, "missing key linear_num_heads"),
        ({"layer_types": ["hybrid"] * 4, "mamba_d_state": 8}, "an unknown state"),
        ({"layer_types": ["conv"] * 4, "conv_L_cache": 3}, "the recurrent state of model"),
        ({"layer_group_size": 2}, "layer_group_size"),
        ({"loop_num": 2}, "loop_num"),
        ({"model_type": "step5", "sparse_config": {"proxy_dim": 64}}, "sparse_config"),
        ({"model_type": "minicpm_sala", "mixer_types": ["minicpm4", "lightning-attn"] * 2}, "mixer_types"),
        ({"compressed_indexer_compress_ratio": 4}, "compressed_indexer_compress_ratio"),
        ({"gdp_num_heads": 4}, "gdp_num_heads"),
        ({"per_layer_config": {"1": {"skip": ["attention"]}}}, "skip"),
        ({"per_layer_config": {"1": {"swa_head_dim": 8}}}, "swa_head_dim"),
        ({"model_type": "zaya", "ffn_hidden_size": 8}, "older form"),
        ({"model_type": "gemma4_text", "sliding_window": 8, "num_kv_shared_layers": 4}, "no cache of its own"),
        ({"is_encoder_decoder": True}, "cross-attention"),
    ],
)
def test_a_cache_that_is_not_modelled_is_never_read_as_another(keys, named):
    model = Model.from_hf_config(PLAIN | keys)
    with pytest.raises(PlanError, match=f"{named}.*which eeplan does not model"):
        kv.plan_routes(model, Layout(), Layout())


def test_layers_with_sizes_of_their_own_become_groups_of_their_own():
    overrides = {"01": {"num_key_value_heads": 2}, 2: {"intermediate_size": 8}, "3": {"num_key_value_heads": 2}}
    groups = Model.from_hf_config(PLAIN | {"per_layer_config": overrides}).groups
    found = [(group.name, group.layers, group.heads, group.follows) for group in groups]
    assert found == [("attention", (0, 2), 8, None), ("attention_2", (1, 3), 2, "attention")]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("hrm_text", {"head_dim": 8, "H_cycles": 2, "L_cycles": 1}),
        (
            "dots3_note_text",
            {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "index_head_dim": 8, "swa_kv_lora_rank": 32}
            | {"num_key_value_heads": 8},
        ),
        ("gemma4_text", {"head_dim": 8, "num_key_value_heads": 4, "sliding_window": 8, "global_head_dim": 16}),
        (
            "inkling_text",
            {
                "head_dim": 8,
                "num_key_value_heads": 2,
                "swa_head_dim": 4,
                "swa_num_key_value_heads": 4,
                "sliding_window_size": 8,
                "conv_kernel_size": 4,
                "local_layer_ids": [0, 3],
            },
        ),
        ("lfm2", {"num_key_value_heads": 2, "conv_L_cache": 3, "full_attn_idxs": [2]}),
    ],
)
def test_a_checkpoints_own_spelling_has_the_cache_that_transformers_makes_of_it(family, keys):
    published = Model.from_hf_config(PLAIN | keys | {"model_type": family})
    saved = Model.from_hf_config(transformers.AutoConfig.for_model(family, **PLAIN, **keys).to_dict())
    assert published.groups and Layout().cache_bytes(published, 100) == Layout().cache_bytes(saved, 100)


def test_a_key_that_is_left_out_has_its_familys_default_and_a_null_has_not():
    text = {"model_type": "gemma3_text", "num_hidden_layers": 48, "hidden_size": 3840, "num_attention_heads": 16}
    gemma3 = Model.from_hf_config({"model_type": "gemma3", "text_config": text})
    assert caches(gemma3) == [("full", 8, 4, 1024), ("sliding", 40, 4, 1024)]
    nulls = dict.fromkeys(("head_dim", "num_key_value_heads", "sliding_window"))
    assert caches(Model.from_hf_config({"text_config": text | nulls})) == [("full", 48, 16, 960)]


def test_draft_layers_have_the_kind_that_the_config_lists():
    types = ["full_attention"] * 4 + ["sliding_attention"]
    model = Model.from_hf_config(PLAIN | {"layer_types": types, "sliding_window": 8, "num_nextn_predict_layers": 1})
    assert model.group("sliding").layers == (4,)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"moe_num_experts": 64, "moe_k": 6}, (64, 6)),
        ({"moe_num_experts": [64, 64], "moe_k": 6}, (64, 6)),
        ({"num_experts": 16, "num_experts_per_token": 4, "top_k": 50}, (16, 4)),
        ({"num_experts": 64, "moe_topk": [8] * 4}, (64, 8)),
        ({"num_experts": 128, "top_k_experts": 8, "enable_moe_block": False}, (0, 0)),
    ],
)
def test_experts(keys, expected):
    model = Model.from_hf_config(PLAIN | keys)
    assert (model.experts, model.top_k) == expected


@pytest.mark.parametrize(
    ("name", "dtype", "cells"),
    [
        ("llama-3.1-70b", "fp8", [256]),
        ("llama-3.1-70b", "int8_per_token_head", [256 + 8]),
        ("deepseek-v3.2", "fp8_ds_mla", [656, 132]),
        ("qwen3-30b-a3b", "mxfp8", [2 * (128 + 4)]),
        ("qwen3-30b-a3b", "nvfp4", [2 * (64 + 8)]),
        ("qwen3-30b-a3b", "mxfp4", [2 * (64 + 4)]),
        ("mimo-v2-flash", "fp4_mx_block16", [96 + 12 + 64 + 8] * 2),
        ("deepseek-v3", "nvfp4", [288 + 36]),
        ("deepseek-v3.2", "nvfp4_ds_mla", [352, 132]),
        ("deepseek-v4-flash", "fp8_ds_mla", [584, 584, 8192, 132, 2048, 584, 4096]),
        ("glm5-next", "mxfp4_mla", [272, 128 * 128 * 4 + 768, 1536, 132, 512]),
        ("qwen3-next-80b-a3b", "fp8", [512, 128 * 131 * 2, 1536]),
    ],
)
def test_quantised_caches_carry_their_scales(name, dtype, cells):
    assert [group.cell_bytes for group in Model.preset(name, dtype=dtype).groups] == cells


@pytest.mark.parametrize(
    ("name", "dtype", "size"),
    [("deepseek-v4-flash", "mxfp4", 68), ("minimax-m3", "fp8", 128), ("minimax-m3", "nvfp4", 72)],
)
def test_quantised_indexers(name, dtype, size):
    assert Model.preset(name, indexer_dtype=dtype).group("indexer").cell_bytes == size


@pytest.mark.parametrize("typed", ["fp4", "int4", "float4", "mxfp6", "nvfp8", "mxfp8_e4m3", "int4_per_token_head", ""])
def test_an_unknown_type_is_not_taken_for_one_of_another_size(typed):
    for make in (lambda: Model.preset("qwen3-30b-a3b", dtype=typed), lambda: Part("key", 8, typed)):
        with pytest.raises(PlanError, match="is not known; use one of"):
            make()


def test_the_bytes_that_a_rank_holds():
    model = Model.preset("deepseek-v4-flash", dtype="fp8_ds_mla")
    sizes = {"attention": 256, "sliding": 64, "compressor": 4, "indexer_compressor": 4, "compressor_2": 8}
    compressed = 21 * 256 * (584 + 132) + 20 * 8 * 584
    windows = 43 * 128 * 584 + 21 * 8 * (8192 + 2048) + 20 * 128 * 4096
    assert Layout(tp=2, block_size=sizes).cache_bytes(model, 1024) == (compressed + windows,) * 2
    glm = Model.preset("glm5-next")
    assert Layout().cache_bytes(glm, 3200)[0] - Layout().cache_bytes(glm, 1600)[0] == 11 * (1600 * 1024 + 100 * 256)
    llama = Model.preset("llama-3.1-70b")
    assert Layout(tp=2, pp=2, pcp=2).cache_bytes(llama, 33) == (40 * 4 * 32 * 512,) * 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Model.from_hf_config({}), "no num_hidden_layers"),
        (lambda: Model.from_hf_config({"num_hidden_layers": 2, "num_attention_heads": 2}), "no hidden_size"),
        (lambda: Model.from_hf_config(PLAIN | {"kv_lora_rank": 512}), "no qk_rope_head_dim"),
        (lambda: Model.from_hf_config(PLAIN | {"num_key_value_heads": "8"}), "num_key_value_heads='8'"),
        (lambda: Model.from_hf_config(PLAIN | {"layer_types": ["full_attention"]}), "does not name 4 layers"),
        (lambda: Model.from_hf_config(PLAIN | {"num_hidden_layers": 10**9}), "past the limit"),
        (lambda: Model.from_hf_config(PLAIN, dtype="bfloat"), "did you mean 'bfloat16'"),
        (lambda: Model.from_hf_config(PLAIN, dtype="NV-FP4"), "did you mean 'nvfp4'"),
        (lambda: Model.from_hf_config(PLAIN | {"head_dim": 80}, dtype="mxfp8"), "blocks of 32 elements"),
        (lambda: Model.preset("deepseek-v3", dtype="mxfp8"), "gives this MLA cache"),
        (lambda: Model.preset("deepseek-v4-pro", dtype="mxfp4"), "indexer_dtype='mxfp4'"),
        (lambda: Model.from_hf_config(PLAIN | {"moe_topk": [1, 2]}), "differs from layer to layer"),
        (lambda: Model.from_hf_config(PLAIN | {"per_layer_config": {"9": {}}}), "layer=9 is past the limit"),
        (lambda: CacheGroup("a", [0], 1, [Part("k", 1)], kind="state", tokens_per_cell=2), "only a 'full' group"),
        (lambda: CacheGroup("a", [0], 1, [Part("k", 1)], follows=1.5), "follows=1.5"),
        (lambda: Part("k", 4, np.array(["a", "b"])), "dtype=array"),
        (lambda: Model.preset("kimi-k2", indexer_dtype="nonsense"), "indexer_dtype='nonsense' is not known"),
        (lambda: Model.from_hf_config("config.json"), "eeexec.load_model"),
        (lambda: Model.preset("deepseek3"), "did you mean 'deepseek-v3'"),
        (lambda: Model(2, [CacheGroup("a", [2], 1, [Part("k", 1)])]), "a.layers=2 is past the limit"),
        (lambda: CacheGroup("a", [0], 1, [Part("k", 1)], kind="sliding"), "a window of 1 or more"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(PlanError, match=message):
        make()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 70) | st.floats() | st.sampled_from(["", "L", "mamba", "float16"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("key"), inner),
    max_leaves=4,
)
CONFIGS = [*PRESETS.values(), *(tiny.COMMON | keys | {"model_type": family} for family, keys in tiny.FAMILIES.items())]
KEYS = ["layer_types", "model_type", "dtype", "text_config", "indexer_types", "per_layer_config", "mtp_layer_types"]


@settings(max_examples=300)
@given(st.sampled_from(CONFIGS), st.data())
def test_any_damaged_config_is_read_or_refused(config, data):
    damage = data.draw(st.dictionaries(st.sampled_from([*config, *KEYS]), JSON, max_size=3))
    try:
        model = Model.from_hf_config(config | damage)
    except PlanError as error:
        assert ";" in str(error)  # The cause, then the cure.
    else:
        assert model.groups or model.unmodelled


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_loads_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(PLAIN, indent=2), encoding, newline="\r\n")
    assert load_model(tmp_path) == load_model(str(tmp_path / "config.json")) == Model.from_hf_config(PLAIN)


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "does not exist"), ("", "not JSON"), pytest.param("[" * 10**5, "not JSON", id="deep"), ("[]", "JSON list")],
)
def test_a_file_that_is_no_config_is_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(PlanError, match=message):
        load_model(tmp_path)
