"""Every decoder family of `transformers` is refused by name, or read as the cache that it really makes.

A family runs at its default size on torch's meta device, which has shapes and no data. The two whose
routing needs data run small.
"""

import importlib
import math
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from eeplan import Layout, Model, PlanError, kv
from tests import peers
from tests.models import oracle

TOKENS = 11
CLASSES = (
    auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    | auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
)
FAMILIES = sorted({*CLASSES, "audioflamingo3", "canary", "cohere_asr", "glm_image"})  # Those four are served too.
CROSS_ATTENTION = [
    "bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "blt", "canary", "cohere_asr",
    "florence2", "marian", "mbart", "mllama",
    "musicgen", "musicgen_melody", "mvp", "pegasus", "pix2struct", "plbart", "pp_formulanet", "prophetnet", "t5gemma2",
    "trocr", "udop", "vision-encoder-decoder", "whisper",
]  # fmt: skip
NO_CACHE_OF_THEIR_OWN = ["gemma4_assistant", "gemma4_unified_assistant"]
NOT_SERVED = [
    "cpmant", "gpt_neo", "kosmos-2", "kosmos-2.5", "kyutai_speech_to_text", "pi0", "pi05", "recurrent_gemma",
    "reformer", "rwkv", "xlm", "xlnet", "xlstm",
]  # fmt: skip
REFUSED = {*CROSS_ATTENTION, *NO_CACHE_OF_THEIR_OWN, *NOT_SERVED}

READ = [family for family in FAMILIES if family not in REFUSED]
NEED_DATA = ["jetmoe", "xmod"]
ROUTING = r"(?i)moe|experts|router|gat(e|ing)|ffn"
ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What a family's default config leaves out, and needs in order to run. By the type of its text model.
NEEDED = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["sparse"] * 32, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "deepseek_v2": {"num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "glm4v_text": {"rope_parameters": ROPE | {"mrope_section": [16, 24, 24]}},
    "glm4v_moe_text": {"head_dim": 64, "rope_parameters": ROPE | {"mrope_section": [8, 12, 12]}},
    "glm_image_text": {"rope_parameters": ROPE | {"mrope_section": [16, 24, 24]}},
    "jetmoe": {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 128},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 64},
    "xmod": {"default_language": "en_XX", "num_hidden_layers": 2, "vocab_size": 128},
    **{name: {"head_dim": 128} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": ROPE | {"mrope_section": [16] * 4}},
}  # fmt: skip


class NoData(TorchDispatchMode):
    """Answers the few questions that a forward pass asks of its data."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return False if args[0].dtype == torch.bool else 0
        if function is torch.ops.aten.nonzero.default and args[0].is_meta:
            return torch.empty(0, args[0].dim(), dtype=torch.long, device="meta")
        return function(*args, **(kwargs or {}))


def default_config(family):
    if family == "vision-encoder-decoder":  # It has no defaults.
        return {"model_type": family, "is_encoder_decoder": True}
    if family == "gemma4_assistant":  # Its defaults fail its own validation.
        family = "gemma4_unified_assistant"
    options = {}
    if family.startswith("musicgen"):
        options = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
    return transformers.AutoConfig.for_model(family, **options)


def is_refused(family):
    config = default_config(family)
    try:
        model = Model.from_hf_config(config if isinstance(config, dict) else config.to_dict())
        kv.plan_routes(model, Layout(), Layout())
    except PlanError as error:
        assert error.cure
        return True
    return False


def test_the_refused_families_and_the_count_in_the_docs():
    assert {family for family in FAMILIES if is_refused(family)} ^ REFUSED == set()
    page = " ".join((Path(__file__).parents[2] / "docs/models.md").read_text().split())
    read, total = map(int, re.search(r"reads (\d+) of the (\d+) decoder families", page).groups())
    assert (read, total) == (len(READ), len(FAMILIES))


def served_architectures():
    registry = (peers.wheel("vllm", "0.35.0") / "vllm/model_executor/models/registry.py").read_text()
    names = set(re.findall(r'^    "(\w+)": ', registry.partition("_PREVIOUSLY_SUPPORTED_MODELS")[0], re.M))
    for path in (peers.wheel("sglang", "1.0.1") / "sglang/srt/models").rglob("*.py"):
        for entry in re.findall(r"^EntryClass = (\[.*?\]|\w+)", path.read_text(), re.M | re.S):
            names.update(re.findall(r"\w+", entry))
    return names


@pytest.mark.opt_in
def test_what_the_frameworks_serve_is_swept_and_not_refused_as_unserved():
    generates = re.compile(r"^class (\w+(?:ForCausalLM|ForConditionalGeneration|LMHeadModel))\(", re.M)
    architectures = served_architectures()
    paths = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    served = {path.parent.name for path in paths if architectures.intersection(generates.findall(path.read_text()))}
    assert len(served) > 100
    assert served - {model_type_to_module_name(family) for family in FAMILIES if family not in NOT_SERVED} == set()


def text_config(config):
    return getattr(config, "thinker_config", config).get_text_config(decoder=True)


def main_caches(config):
    """Those of the main layers, or None if the config is refused."""
    try:
        model = Model.from_hf_config(config)
    except PlanError:
        return None
    if model.unmodelled:
        return None
    return Counter(
        (layer, group.kind, group.window, group.tokens_per_cell, group.heads, group.parts)
        for group in model.groups
        for layer in group.layers
        if layer < model.layers
    )


@pytest.mark.opt_in
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", READ)
def test_a_key_that_is_left_out_means_what_it_does_in_transformers(family):
    kind = type(text_config(default_config(family)))
    whole = kind().to_dict()
    sizes = {key: whole[key] for key in ("model_type", "num_hidden_layers", "num_attention_heads") if key in whole}
    if "hidden_size" in whole:  # so that a head's size does not follow from it by chance
        sizes["hidden_size"] = 3 * whole["hidden_size"]
    try:
        whole = kind.from_dict(dict(sizes)).to_dict()
    except Exception:  # Its sizes are tied to each other.
        sizes = {key: whole[key] for key in sizes}
    right = main_caches(whole)
    assert main_caches(sizes) in (None, right)
    for key in whole.keys() - {"model_type"}:
        partial = {name: value for name, value in whole.items() if name != key}
        if (ours := main_caches(partial)) not in (None, right):
            assert main_caches(kind.from_dict(partial).to_dict()) in (ours, None), key


def runnable(family):
    """The family's config, and its text model."""
    config = default_config(family)
    text = text_config(config)
    for key, value in NEEDED.get(text.model_type, {}).items():
        setattr(text, key, value)
    if getattr(text, "is_decoder", None) is False:
        text.is_decoder = True
    if family == "dbrx":
        text.attn_config.rope_theta = 1e4
        text.attn_config.clip_qkv = 8.0
    return config, text_class(text)._from_config(text, dtype=torch.bfloat16).eval()


def text_class(text):
    if type(text) in auto.MODEL_FOR_CAUSAL_LM_MAPPING:
        return auto.MODEL_FOR_CAUSAL_LM_MAPPING[type(text)]
    module = type(text).__module__.replace("configuration_", "modeling_")
    if text.model_type == "blip_text_model":
        module += "_text"
    classes = [each for each in vars(importlib.import_module(module)).values() if isinstance(each, type)]
    models = [
        each
        for each in classes
        if issubclass(each, transformers.PreTrainedModel) and each.config_class is type(text)
        if "PreTrained" not in each.__name__
    ]
    return min(models, key=lambda each: len(each.__name__))


@pytest.mark.opt_in
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", [family for family in READ if family != "openai-gpt"])  # It keeps no cache there.
def test_a_family_that_is_read_has_the_cache_and_the_experts_of_its_model(family):
    with torch.no_grad(), torch.device("cpu" if family in NEED_DATA else "meta"):
        config, network = runnable(family)
        inputs = {"input_ids": torch.zeros(1, TOKENS, dtype=torch.long)}
        if family == "idefics":
            inputs["image_encoder_embeddings"] = torch.zeros(1, 1, 1, config.vision_config.embed_dim).bfloat16()
            inputs["image_attention_mask"] = torch.ones(1, TOKENS, 1, dtype=torch.bool)
        if family in ("blip", "granite4_vision"):  # Their text models make none themselves.
            inputs["cache"] = transformers.DynamicCache(config=config)
        if family == "voxtral_realtime":
            inputs["t_cond"] = torch.zeros(1, config.text_config.hidden_size, dtype=torch.bfloat16)
        with NoData():
            past = network(**inputs, use_cache=True).cache
    model = Model.from_hf_config(config.to_dict())
    check_cache(model, getattr(past, "self_attention_cache", past))
    assert (model.experts, model.top_k) == (
        count(network, "num_experts"),
        count(network, "top_k", "moe_top_k", "top_k_experts"),
    )


def count(network, *attributes):
    """What the model's routers and experts go by."""
    modules = [module for module in network.modules() if re.search(ROUTING, type(module).__name__)]
    for owners in (modules, [module.config for module in modules if hasattr(module, "config")]):
        if found := {getattr(owner, name, None) for owner in owners for name in attributes} - {None}:
            return max(found)
    return 0


def check_cache(model, past):
    """Each part has the heads and the size of a tensor of `past`, each window is its window, and none is left over."""
    places, seen = oracle.cache_layers(model), set()
    for (name, layer), views in oracle.views(model, past, TOKENS).items():
        group = model.group(name)
        assert {view.part for view in views} == set(range(len(group.parts))), name
        for part, tensor, _ in views:
            assert (tensor.shape[1], math.prod(tensor.shape[2:])) == (group.heads, group.parts[part].size), name
            seen.add(tensor.untyped_storage()._cdata)
        if oracle.role(group) in ("attention", "sliding", "chunked"):
            real = past.layers[places[name, layer]]
            if group.tokens_per_cell > 1:
                assert len(views[0].tensor) == math.ceil(TOKENS / group.tokens_per_cell)
            elif not hasattr(real, "prefill_keys"):
                assert group.window == getattr(real, "sliding_window", 0), name
    assert seen == {tensor.untyped_storage()._cdata for tensor in oracle.tensors(past)}
