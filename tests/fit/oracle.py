"""The networks that `transformers` builds, on torch's meta device, which has shapes and no data."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from eeplan.weights._vision import WRAPPERS
from tests.models import test_sweep as sweep

# Families whose checkpoints bring their own code, and the family of `transformers` that has the same network.
SAME_AS = {"kimi_k2": "deepseek_v3", "minimax_m3": "minimax_m3_vl_text"}
# What a family's default config needs in order to be counted, by the type of its text model.
NEEDED = sweep.NEEDED | {"gemma4_text": {"hidden_size_per_layer_input": 0}}


def default_config(family):
    """The family's `config.json` at its default size."""
    config = transformers.AutoConfig.for_model(SAME_AS.get(family, family))
    text = config.get_text_config(decoder=True)
    for key, value in NEEDED.get(text.model_type, {}).items():
        setattr(text, key, value)
    return config.to_dict() | {"model_type": family}


def network(values):
    values = copy.deepcopy(values)
    family = values.pop("model_type")
    values.pop("quantization_config", None)
    config = transformers.CONFIG_MAPPING[SAME_AS.get(family, family)].from_dict(values)
    kind = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)] if family in WRAPPERS else sweep.text_class(config)
    with torch.device("meta"):
        return kind._from_config(config)


def parameters(values):
    """A text model that has no class with a head counts with one, as its wrapper would build it."""
    built = network(values)
    count = built.num_parameters()
    if built.get_output_embeddings() is None and not values.get("tie_word_embeddings"):
        count += built.get_input_embeddings().weight.numel()
    return count
