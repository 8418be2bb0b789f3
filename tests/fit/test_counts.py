"""Each family that eeplan counts has the parameters that `transformers` gives it."""

import re

import pytest

from eeplan import PlanError
from eeplan.weights import Checkpoint
from eeplan.weights._families import FAMILIES
from eeplan.weights._vision import WRAPPERS
from tests.fit import oracle

pytestmark = pytest.mark.filterwarnings("ignore")
COMPARED = [family for family in (*FAMILIES, *WRAPPERS) if not family.startswith("kimi_k3")]  # It is in test_sizes.
each_family = pytest.mark.parametrize("family", COMPARED)
UNRELATED = re.compile(
    r"token_i|label|^output_(hid|att|rou)|return_dict|_eps|dropout|initializer|transformers_v|chunk_size_f|problem_type"
    r"|architectures|_name_or|is_encoder|use_cache|rope_param|dtype|max_position|model_type"
)
# Configs that contradict themselves, or where transformers takes a width of 0 to mean its default.
NONSENSE = {
    "hy_v3": ["num_shared_experts=0"],
    "longcat_flash": ["qk_nope_head_dim=256", "qk_head_dim=384"],
    "nemotron_h": ["moe_shared_expert_intermediate_size=0"],
}


def shallow(config, layers=8):
    """The config with few layers, which is quick to build."""
    if isinstance(config.get("text_config"), dict):
        return config | {"text_config": shallow(config["text_config"], layers)}
    depth = config.get("num_hidden_layers", 0)
    if depth <= layers or "num_layers" in config or config.get("per_layer_config"):
        return config
    cut = {key: value[:layers] for key, value in config.items() if isinstance(value, list) and len(value) == depth}
    return config | cut | {"num_hidden_layers": layers}


@each_family
@pytest.mark.parametrize("cut", [shallow, pytest.param(dict, marks=pytest.mark.opt_in, id="whole")])
def test_a_family_at_its_default_size(family, cut):
    config = cut(oracle.default_config(family))
    assert Checkpoint.from_hf_config(config).parameters == pytest.approx(oracle.parameters(config), rel=1e-4)


def changes(config):
    """Each key left out, null, flipped or doubled, and each list of layer kinds rolled or made of one kind."""
    for key, value in config.items():
        if UNRELATED.search(key):
            continue
        if key in ("text_config", "vision_config") and value:
            yield from ((f"{key}.{what}", config | {key: inner}) for what, inner in changes(value))
            continue
        yield f"no {key}", {other: kept for other, kept in config.items() if other != key}
        values = []
        if isinstance(value, bool):
            values = [not value]
        elif isinstance(value, int):
            values = [2 * value or 2, 0, None]
        elif value is None:
            values = [2]
        elif isinstance(value, list):
            values = [value[:1] * len(value), value[-1:] * len(value)] if value else [[1]]
        yield from ((f"{key}={new}", config | {key: new}) for new in values if new != value)


@pytest.mark.opt_in
@each_family
def test_no_key_changes_the_count_unseen(family):
    wrong, compared = {}, 0
    for what, config in changes(shallow(oracle.default_config(family))):
        try:
            ours = Checkpoint.from_hf_config(config).parameters
        except PlanError:
            continue
        if ours is None or what in NONSENSE.get(family, ()):
            continue
        try:
            theirs = oracle.parameters(config)
        except Exception:  # No model has such a config.
            continue
        compared += 1
        if ours != pytest.approx(theirs, rel=1e-3):
            wrong[what] = round(ours / theirs - 1, 4)
    assert compared > 10 and not wrong, str(wrong)
