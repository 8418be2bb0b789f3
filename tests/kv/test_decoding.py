"""Real models decode the same tokens from a cache that moved between processes, and others from a damaged one."""

import pytest
import torch
import transformers

from eeplan import Layout
from examples import move_cache

TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
    "eos_token_id": None,
}
WINDOW = {"layer_types": ["sliding_attention", "full_attention"] * 2, "use_sliding_window": True, "sliding_window": 9}
HYBRID = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "mlp_only_layers": [0, 1, 2, 3],
}


@pytest.mark.parametrize(("family", "keys"), [("qwen3", WINDOW), ("qwen3_next", HYBRID)])
def test_windows_and_recurrent_states(family, keys):
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **TINY, **keys))
    layouts = Layout(pp=2, block_size=8), Layout(tp=4, dcp=2, block_size=3)
    found = move_cache.compare(network.eval(), torch.randint(128, (1, 38)), *layouts, new_tokens=12)
    assert found["alone"] == found["moved"] != found["damaged"]


def test_smollm2(capsys):
    try:
        transformers.AutoConfig.from_pretrained(move_cache.NAME)
    except OSError:
        pytest.skip("the model hub cannot be reached")
    assert move_cache.main() == 0
    assert "Biscuit" in capsys.readouterr().out
