"""The caches of the newest models, through the wheels' own cache planner, block manager and scheduler."""

from types import SimpleNamespace

import pytest
import torch

from eeexec.frameworks import InterfaceError
from eeexec.frameworks.vllm._pages import page_views
from eeplan import PlanError
from tests import peers
from tests.peers import source
from tests.vllm import official
from tests.vllm.engine import Settings
from tests.vllm.formats import DEEPSEEK_V4, layer

pytestmark = pytest.mark.interface
every_version = pytest.mark.parametrize("wheel", official.VERSIONS, indirect=True)
PACKED = {"order": "BLHNC"}  # Pages of different sizes lie side by side in a block.
GLM = ("mla", "glm indexer", "glm ring") * 2
HY = ("sm120 latent", "hy indexer", "hy ring") * 2
QWEN = ("full", "qwen indexer", "qwen ring") * 2


@every_version
def test_deepseek_v4_on_and_off_every_boundary(pair):
    prefill, decode = pair(DEEPSEEK_V4, PACKED | {"tp": 2, "block_size": 32}, PACKED | {"pp": 2})
    for number, length in enumerate((2, 5, 16, 17, 18, 33, 71)):
        prompt = range(100 * number, 100 * number + length)
        assert decode.serve(prompt, prefill.offer(prompt), max_tokens=18) == 1
        prefill.run()


@pytest.mark.parametrize(
    "kinds",
    [DEEPSEEK_V4, GLM, HY, QWEN, ("v4 window", "v4 plain", "v4 mxfp4 indexer"), ("full", "minimax indexer")],
    ids=lambda kinds: kinds[1],
)
def test_with_a_prefix_that_decode_has(pair, kinds):
    prefill, decode = pair(kinds, PACKED | {"block_size": 32}, PACKED | {"tp": 2})
    decode.serve(range(49))
    for prompt in (range(51), range(71), range(66)):
        assert decode.serve(prompt, prefill.offer(prompt), max_tokens=6) == 1
        prefill.run()


@pytest.mark.parametrize("kind", ["delta attention", "short conv"])
def test_more_states_change_their_tp(pair, kind):
    prefill, decode = pair(("full", kind) * 2, {"tp": 4}, {"tp": 2})
    assert decode.serve(range(40), prefill.offer(range(40))) == 1


def heads_of(start, config, tp):
    """What the connector makes of two layers that each have one head on a rank."""
    text = Settings(to_dict=lambda: {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 2} | config)
    engine = start("kv_both", ("full", "sliding"), tp=tp, heads=1, model={"hf_text_config": text})
    return [group.heads for group in engine.ranks[0].connector.get_handshake_metadata().model.groups]


def test_layers_whose_heads_differ_are_not_taken_for_replicas(start):
    mimo = {"model_type": "mimo_v2_flash", "num_key_value_heads": 1, "swa_num_key_value_heads": 2, "sliding_window": 8}
    assert heads_of(start, mimo, tp=2) == [1, 2]
    assert heads_of(start, mimo | {"model_type": "not known"}, tp=2) == [2, 2]


def test_a_layer_that_reads_anothers_cache_moves_nothing(start):
    (rank,) = start("kv_both").ranks
    rank.config.compilation_config.static_forward_context["model.layers.3.attn"].kv_sharing_target_layer_name = "first"
    rank.register(None)
    assert rank.connector.get_handshake_metadata().model.layers == 3


def test_context_parallelism_may_not_split_a_cell(start):
    with pytest.raises(PlanError, match="interleave-size that is a multiple of 4"):
        start("kv_both", ("mla", "glm indexer"), tp=2, dcp=2, heads=1, **PACKED)


def nvfp4(tensor, *, trtllm):
    quantised = SimpleNamespace(is_nvfp4=True)
    spec = SimpleNamespace(num_kv_heads=2, num_head_slots=4, state_content_bytes=18, kv_quant_mode=quantised)
    return page_views("attn", spec, layer("FLASHINFER", impl=SimpleNamespace(nvfp4_trtllm=trtllm)), tensor)


@pytest.mark.parametrize("is_heads_first", [True, False])
def test_nvfp4_pages_are_cut_as_flashinfer_cuts_them(is_heads_first):
    root = peers.wheel("vllm", official.NEWEST) / "vllm"
    theirs = {"torch": torch}
    source.definitions(root / "utils/torch_utils.py", ["nvfp4_split_data_scale"], theirs)
    source.definitions(root / "v1/attention/backends/flashinfer.py", ["_nvfp4_kv_views"], theirs)
    raw = torch.randint(256, (3, 4 * 8 * 18), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensor = raw.view(3, 4, 8, 18) if is_heads_first else raw.view(3, 8, 4, 18).transpose(1, 2)
    (keys, values), (key_scales, value_scales), _ = theirs["_nvfp4_kv_views"](tensor, 2)
    for ours, view in zip(nvfp4(tensor, trtllm=False), (keys, key_scales, values, value_scales), strict=True):
        assert torch.equal(ours, view.view(torch.uint8).transpose(1, 2) if is_heads_first else view.view(torch.uint8))
    with pytest.raises(InterfaceError, match="mix the scales of neighbouring tokens"):
        nvfp4(tensor, trtllm=True)


def test_deepseek_v41s_records_are_not_read_as_v4s():
    spec = SimpleNamespace(state_content_bytes=528, num_head_slots=None)
    with pytest.raises(InterfaceError, match="packed DEEPSEEK_SPARSE_SWA pages of 528"):
        page_views("attn", spec, layer("DEEPSEEK_SPARSE_SWA"), torch.zeros(2, 1, 4, 528, dtype=torch.uint8))
