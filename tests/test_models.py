import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from eeexec import load_model
from eeplan import CacheGroup, Layout, Model, Part, PlanError, kv
from eeplan.model._presets import PRESETS

# For each cache group: its kind, its layers with draft ones, its heads, and the bytes of a cell.
MLA = ("full", 62, 1, 1152)
PUBLISHED = {
    "deepseek-v3": [MLA],
    "deepseek-v3.2": [MLA, ("full", 62, 1, 256)],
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


def test_published_configs_equal_their_presets_or_are_refused_by_name(shared):
    models = {path.stem: load_model(path) for path in (shared / "models").glob("*.json")}
    compressed = models.pop("deepseek-v4-flash")
    assert models == {name: Model.preset(name) for name in PUBLISHED}
    assert compressed.experts == 256
    with pytest.raises(PlanError, match=r"deepseek_v4 has a cache that is compressed.*compress_ratios"):
        kv.plan_routes(compressed, Layout(), Layout())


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
    "family", ["dory", "gemma3n", "kimi_linear", "longcat_flash", "mimo_v2_flash", "minimax", "qwen4", "xlstm"]
)
def test_a_cache_that_is_not_modelled_is_never_read_as_plain_attention(family):
    model = Model.from_hf_config(transformers.AutoConfig.for_model(family).to_dict())
    with pytest.raises(PlanError, match="which eeplan does not model"):
        kv.plan_routes(model, Layout(), Layout())


@pytest.mark.parametrize(
    ("name", "dtype", "cells"),
    [
        ("llama-3.1-70b", "fp8", [256]),
        ("llama-3.1-70b", "int8_per_token_head", [256 + 8]),
        ("deepseek-v3.2", "fp8_ds_mla", [656, 132]),
        ("qwen3-next-80b-a3b", "fp8", [512, 128 * 131 * 2, 1536]),
    ],
)
def test_quantised_caches_carry_their_scales(name, dtype, cells):
    assert [group.cell_bytes for group in Model.preset(name, dtype=dtype).groups] == cells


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
KEYS = sorted({*PLAIN, "layer_types", "model_type", "dtype", "text_config", "indexer_types"}.union(*PRESETS.values()))


@given(st.sampled_from(list(PRESETS.values())), st.dictionaries(st.sampled_from(KEYS), JSON, max_size=3))
def test_any_damaged_config_is_read_or_refused(config, damage):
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
