"""Weights count at the size at which they are stored."""

import json

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eeplan import Layout, Model, PlanError
from eeplan.weights import Checkpoint, expert_bytes, expert_layers, least_rank_bytes, rank_bytes
from eeplan.weights._sized import sized, total
from tests.fit import oracle

# The bytes of the tensors of published checkpoints, as public copies of their indexes and headers give them. Most
# hold a draft layer, and some give it an embedding and a head of its own.
PUBLISHED = [
    ("deepseek-ai/DeepSeek-V3", 688_574_839_360, "draft and ends"),
    ("deepseek-ai/DeepSeek-V4-Flash", 159_609_485_896, "draft"),
    ("deepseek-ai/DeepSeek-V4-Pro", 864_704_792_696, "draft"),
    ("moonshotai/Kimi-K2-Instruct", 1_029_173_265_504, ""),
    ("moonshotai/Kimi-K2-Thinking", 594_205_920_512, ""),
    ("moonshotai/Kimi-K2.5", 595_148_192_736, ""),
    ("moonshotai/Kimi-K3", 1_560_860_324_864, ""),
    ("openai/gpt-oss-120b", 65_248_815_744, ""),
    ("openai/gpt-oss-20b", 13_761_264_768, ""),
    ("zai-org/GLM-5", 1_507_728_316_928, "draft"),
    ("zai-org/GLM-5.2", 1_506_659_919_872, "draft"),
    ("zai-org/GLM-5.2-FP8", 755_617_140_416, "draft"),
]

DENSE = Checkpoint.preset("llama-3.1-8b").config
MOE = Checkpoint.preset("qwen3-30b-a3b").config
LINEAR = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336)  # DENSE's matrices, but for the embedding and the head
HEAD = 128_256 * 4096
UNKNOWN = DENSE | {"model_type": "novel"}


def nbytes(config, **options):
    return rank_bytes(Checkpoint.from_hf_config(config), Layout(), **options)


@pytest.mark.parametrize(("name", "size", "extra"), PUBLISHED)
def test_published_checkpoints(name, size, extra):
    weights = sized(Checkpoint.named(name))
    extras = {"": (), "draft": weights.draft, "draft and ends": (*weights.draft, weights.embedding, weights.head)}
    assert weights.nbytes + total(extras[extra]) == pytest.approx(size, rel=1e-3)
    assert sized(attrs.evolve(Checkpoint.named(name), nbytes=size)).scale == 1


@pytest.mark.filterwarnings("ignore")
def test_published_configs_agree_with_transformers_and_with_their_presets(shared):
    paths = sorted((shared / "models").glob("*.json"))
    assert len(paths) >= 14
    for path in paths:
        config = json.loads(path.read_text())
        real = Checkpoint.from_hf_config(config)
        assert real.parameters == pytest.approx(oracle.parameters(config), rel=1e-4), path.name
        if path.stem in Checkpoint.presets():
            assert sized(Checkpoint.preset(path.stem)).nbytes == pytest.approx(sized(real).nbytes, rel=1e-3), path.name


def test_every_preset_is_counted_and_has_the_caches_of_its_model():
    for name in Checkpoint.presets():
        checkpoint = Checkpoint.preset(name)
        assert not checkpoint.model().unmodelled, name
        if name in Model.presets():
            assert checkpoint.model() == Model.preset(name), name
        else:
            assert checkpoint.parameters, name
    assert set(Model.presets()) < set(Checkpoint.presets())


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8 + 32 / 128**2),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, 8.25),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32}, 8 + 24 / 32),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5),
        ({"quant_algo": "FP8"}, 8),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, 4.25),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        (group(num_bits=4, group_size=32, type="int"), 4.5),
        (group(num_bits=4, group_size=16, type="float"), 4.5),
        (group(num_bits=8, block_structure=[128, 128], type="float"), 8 + 32 / 128**2),
    ],
)
def test_a_method_has_its_bits_with_scales(settings, bits):
    saved = nbytes(DENSE) - nbytes(DENSE | {"quantization_config": settings})
    assert 16 - 8 * saved / LINEAR == pytest.approx(bits, abs=1e-4)


@pytest.mark.parametrize(
    ("skipped", "parameters"),
    [
        (["lm_head"], 0),
        (["model.layers.1.mlp.down_proj"], 4096 * 14_336),
        (["model.layers.1.mlp"], 3 * 4096 * 14_336),
        (["model.layers.1.mlp*"], 3 * 4096 * 14_336),
        (["o_proj"], 32 * 4096 * 4096),
        (["model.layers.*.self_attn.o_proj"], 32 * 4096 * 4096),
        (["re:.*\\.[kv]_proj$"], 32 * 2 * 1024 * 4096),
    ],
)
def test_modules_that_are_left_out_stay_whole(skipped, parameters):
    def size(**more):
        return nbytes(DENSE | {"quantization_config": {"quant_method": "fp8", **more}})

    assert size(ignored_layers=skipped) - size() == pytest.approx(parameters, abs=1000)


@pytest.mark.parametrize(
    "config",
    [
        UNKNOWN,
        {key: value for key, value in DENSE.items() if key != "vocab_size"},
        DENSE | {"quantization_config": {"quant_method": "novel"}},
        DENSE | {"quantization": {"bits": 4}},
        DENSE | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W3A3"}},
        DENSE | {"quantization_config": {"quant_method": "fp8", "ignore": ["re:(a+)+b"]}},
    ],
)
def test_what_cannot_be_counted_asks_for_the_size_and_then_takes_it(config):
    with pytest.raises(PlanError) as refusal:
        nbytes(config)
    assert refusal.value.field == "checkpoint_gib"
    assert rank_bytes(Checkpoint.from_hf_config(config, nbytes=5 * 10**9), Layout()) == pytest.approx(5e9, rel=1e-6)


def test_float32_files_are_loaded_at_half_their_size():
    stored = Checkpoint.from_hf_config(DENSE | {"torch_dtype": "float32"}, nbytes=2 * nbytes(DENSE))
    assert rank_bytes(stored, Layout()) == nbytes(DENSE)
    assert rank_bytes(stored, Layout(), dtype="float32") == 2 * nbytes(DENSE)


def test_a_flag_quantises_only_what_is_not_quantised_yet():
    assert nbytes(DENSE) - nbytes(DENSE, quantization="fp8") == pytest.approx(LINEAR, rel=1e-5)
    awq = DENSE | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    assert nbytes(awq, quantization="fp8") == nbytes(awq)


def test_an_expert():
    deepseek = Checkpoint.preset("deepseek-v3")
    assert expert_layers(deepseek) == tuple(range(3, 61))
    assert expert_bytes(deepseek) == 3 * 7168 * 2048 + 3 * 56 * 16 * 4
    assert expert_bytes(Checkpoint.from_hf_config(DENSE)) == 0


def test_tensor_parallelism_copies_kv_heads_that_it_cannot_cut():
    def held(tp):
        return rank_bytes(Checkpoint.from_hf_config(DENSE), Layout(tp=tp))

    norms = 2 * 32 * 2 * 4096
    assert 8 * (held(8) - norms) == held(1) - norms
    assert 16 * (held(16) - norms) == held(1) - norms + 2 * 32 * 2 * 1024 * 4096


def test_data_parallelism_copies_all_but_the_routed_experts():
    checkpoint = Checkpoint.from_hf_config(MOE)
    expert = 48 * expert_bytes(checkpoint)
    others = nbytes(MOE) - 128 * expert
    assert (
        rank_bytes(checkpoint, Layout(), dp=8, ep=8) == rank_bytes(checkpoint, Layout(), dp=8) == others + 16 * expert
    )
    assert rank_bytes(checkpoint, Layout(), dp=8, ep=8, redundant=8) == others + 17 * expert
    assert rank_bytes(checkpoint, Layout(), dp=3, ep=3) == others + 43 * expert


def test_pipeline_stages_part_a_tied_head_and_the_last_takes_the_draft():
    tied = Checkpoint.from_hf_config(DENSE | {"tie_word_embeddings": True})
    assert rank_bytes(tied, Layout()) == nbytes(DENSE) - 2 * HEAD
    assert rank_bytes(tied, Layout(pp=2)) == nbytes(DENSE) // 2
    deepseek = Checkpoint.preset("deepseek-v3")
    more = rank_bytes(deepseek, Layout(), draft=True) - rank_bytes(deepseek, Layout())
    assert 257 < more / expert_bytes(deepseek) < 268  # with attention, and the projection into the draft


def test_a_cut_through_a_block_of_scales_is_refused():
    deepseek = Checkpoint.preset("deepseek-v3")
    with pytest.raises(PlanError, match="18432, cannot be cut into 32 parts of whole blocks of 128") as refusal:
        rank_bytes(deepseek, Layout(tp=32), ep=32)
    assert refusal.value.field == "tp"
    assert rank_bytes(attrs.evolve(deepseek, precision="w8a8"), Layout(tp=32), ep=32)


@settings(max_examples=60)
@given(
    name=st.sampled_from(Checkpoint.presets()),
    suffix=st.sampled_from(["", "-FP8", "-NVFP4", "-w4a8", "-AWQ"]),
    layout=st.builds(
        Layout,
        tp=st.sampled_from([1, 2, 8]),
        pp=st.sampled_from([1, 3]),
        convention=st.sampled_from(["vllm", "vllm-ascend", "sglang"]),
    ),
    dp=st.sampled_from([1, 4]),
    expert_parallel=st.booleans(),
)
def test_the_lower_bound_is_one(name, suffix, layout, dp, expert_parallel):
    checkpoint = Checkpoint.named(name + suffix)
    try:
        held = rank_bytes(checkpoint, layout, dp=dp, ep=layout.tp * dp if expert_parallel else 1)
    except PlanError as refusal:
        assert refusal.field in ("tp", "ep", "checkpoint_gib")
    else:
        assert held / 20 < least_rank_bytes(checkpoint, layout, dp=dp) <= held


def test_files_that_hold_more_than_the_config_says_do_not_raise_the_lower_bound():
    doubled = Checkpoint.from_hf_config(DENSE, nbytes=2 * nbytes(DENSE))
    assert rank_bytes(doubled, Layout()) == 2 * nbytes(DENSE)
    assert least_rank_bytes(doubled, Layout()) == nbytes(DENSE)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 70) | st.floats() | st.sampled_from(["", "fp8", "re:(", "*", "Linear"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["0", "weights", "targets"]), inner),
    max_leaves=4,
)
METHODS = ["fp8", "awq", "compressed-tensors", "modelopt", "quark", "ascend"]
SETTINGS = [
    "bits",
    "group_size",
    "weight_block_size",
    "config_groups",
    "quantized_layers",
    "ignore",
    "dynamic",
    "a.weight",
]


@settings(max_examples=150)
@given(st.sampled_from(Checkpoint.presets()), st.data())
def test_any_damaged_config_is_sized_or_refused(name, data):
    config = Checkpoint.preset(name).config
    level = config.get(data.draw(st.sampled_from(["text_config", "vision_config", ""])), config)
    keys = st.sampled_from([*level, "layer_types", "per_layer_config", "linear_attn_config", "quantization_config"])
    level |= data.draw(st.dictionaries(keys, JSON, max_size=2))
    if method := data.draw(st.none() | st.sampled_from(METHODS)):
        damage = data.draw(st.dictionaries(st.sampled_from(SETTINGS), JSON, max_size=3))
        config["quantization_config"] = {"quant_method": method, **damage}
    try:
        checkpoint = Checkpoint.from_hf_config(config, nbytes=data.draw(st.sampled_from([0, 10**10])))
        assert rank_bytes(checkpoint, Layout(tp=2), draft=True) > 0
    except PlanError as refusal:
        assert refusal.cure
