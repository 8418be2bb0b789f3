"""Multimodal wrappers: which family their text model is, and how many parameters their vision tower adds."""

import math
from collections.abc import Callable
from typing import NamedTuple

from eeplan.weights._keys import ConfigKeys, unknown_size


class Wrapper(NamedTuple):
    """`tower` takes the wrapper's keys and the text model's hidden size.

    `tied` is the default for the wrapper's own `tie_word_embeddings`, or None if the text model's key decides.
    `text_alias` is another family's name, by which its config calls its own text model.
    """

    text: str
    tower: Callable[[ConfigKeys, int], int]
    tied: bool | None = False
    text_alias: str = ""


def _linear(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _block(hidden: int, width: int) -> int:
    """A ViT block, with biases and layer norms."""
    return 4 * _linear(hidden, hidden) + _linear(hidden, width) + _linear(width, hidden) + 4 * hidden


def _qwen_ends(vision: ConfigKeys, hidden: int, outputs: int, mergers: int = 1) -> int:
    """The patch embedding, and the MLPs that merge patches into tokens."""
    patch = vision.size("in_channels") * vision.size("temporal_patch_size") * vision.size("patch_size") ** 2
    merged = hidden * vision.size("spatial_merge_size") ** 2
    return patch * hidden + mergers * (_linear(merged, merged) + _linear(merged, outputs))


_QWEN = {"in_channels": 3, "temporal_patch_size": 2, "spatial_merge_size": 2}


def _qwen2(keys: ConfigKeys, text: int) -> int:
    vision = keys.section("vision_config", {**_QWEN, "embed_dim": 1280, "mlp_ratio": 4, "depth": 32, "patch_size": 14})
    hidden = vision.size("embed_dim")
    blocks = vision.size("depth") * _block(hidden, hidden * vision.size("mlp_ratio"))
    return blocks + _qwen_ends(vision, hidden, vision.hidden)


def _qwen2_5(keys: ConfigKeys, text: int) -> int:
    vision = keys.section("vision_config", _QWEN)
    width = vision.size("intermediate_size")
    block = _block(vision.hidden, width) + _linear(vision.hidden, width) - 2 * vision.hidden  # gated, with RMS norms
    return vision.size("depth") * block + _qwen_ends(vision, vision.hidden, vision.size("out_hidden_size"))


def _qwen3_5(keys: ConfigKeys, text: int, mergers: int = 1) -> int:
    vision = keys.section("vision_config", _QWEN)
    blocks = vision.size("depth") * _block(vision.hidden, vision.size("intermediate_size"))
    positions = vision.size("num_position_embeddings") * vision.hidden
    return blocks + positions + _qwen_ends(vision, vision.hidden, vision.size("out_hidden_size"), mergers)


def _qwen3(keys: ConfigKeys, text: int) -> int:
    vision = keys.section("vision_config", {"deepstack_visual_indexes": [8, 16, 24]})
    return _qwen3_5(keys, text, mergers=1 + len(vision.numbers("deepstack_visual_indexes")))


def _vit(vision: ConfigKeys) -> int:
    patch = vision.size("patch_size")
    positions = (vision.size("image_size") // patch) ** 2
    blocks = vision.layers * _block(vision.hidden, vision.size("intermediate_size"))
    return blocks + (vision.size("num_channels") * patch**2 + positions) * vision.hidden


def _llama4(keys: ConfigKeys, text: int) -> int:
    sizes = {"hidden_size": 768, "num_hidden_layers": 34, "intermediate_size": 5632, "vision_output_dim": 7680}
    image = {"image_size": 448, "patch_size": 14, "num_channels": 3}
    vision = keys.section("vision_config", sizes | image | {"projector_input_dim": 4096, "projector_output_dim": 4096})
    adapter = vision.size("intermediate_size") * vision.size("projector_input_dim")
    adapter += vision.size("projector_output_dim") ** 2
    return _vit(vision) + adapter + vision.size("vision_output_dim") * text


def _gemma3(keys: ConfigKeys, text: int) -> int:
    vision = keys.section("vision_config", {"num_channels": 3, "vision_use_head": True})
    pooling = _block(vision.hidden, vision.size("intermediate_size")) if vision.flag("vision_use_head") else 0
    return _vit(vision) + pooling + vision.hidden * text


def _gemma4(keys: ConfigKeys, text: int) -> int:
    if keys.get("audio_config") is not None:
        raise unknown_size("the weights of an audio tower cannot be counted")
    if keys.get("vision_config") is None:
        return 0
    vision = keys.section("vision_config")
    heads = 2 * (vision.heads + vision.size("num_key_value_heads")) * vision.size("head_dim")
    blocks = vision.layers * (heads + 3 * vision.size("intermediate_size") + 4)
    ends = 3 * vision.size("patch_size") ** 2 + 2 * vision.size("position_embedding_size") + text
    return (blocks + ends) * vision.hidden


def _mistral3(keys: ConfigKeys, text: int) -> int:
    vision = keys.section("vision_config", {"num_channels": 3})
    blocks = vision.layers * (4 * vision.hidden + 3 * vision.size("intermediate_size") + 2)
    patch = vision.size("num_channels") * vision.size("patch_size") ** 2
    merger = vision.hidden * keys.size("spatial_merge_size") ** 2
    return (blocks + patch + merger + text) * vision.hidden + text * text


def _kimi(keys: ConfigKeys, text: int) -> int:
    """The published config and transformers spell the keys differently."""
    vision = keys.section("vision_config")
    hidden = vision.size("hidden_size", "vt_hidden_size")
    block = _block(hidden, vision.size("intermediate_size", "vt_intermediate_size"))
    height = vision.size("pos_emb_height", "init_pos_emb_height")
    positions = height * vision.size("pos_emb_width", "init_pos_emb_width")
    merged = hidden * math.prod(vision.numbers("merge_kernel_size") or (2, 2))
    ends = (3 * vision.size("patch_size") ** 2 + positions) * hidden + _linear(merged, merged) + _linear(merged, text)
    return vision.size("num_hidden_layers", "vt_num_hidden_layers") * block + ends


def _minimax(keys: ConfigKeys, text: int) -> int:
    vision = keys.section("vision_config", {"num_channels": 3, "temporal_patch_size": 2, "spatial_merge_size": 2})
    patch = vision.size("num_channels") * vision.size("temporal_patch_size") * vision.size("patch_size") ** 2
    blocks = vision.layers * _block(vision.hidden, vision.size("intermediate_size"))
    merged = text * vision.size("spatial_merge_size") ** 2
    projector = (vision.hidden + text + merged + text) * keys.size("projector_hidden_size")
    return blocks + patch * vision.hidden + projector


def _glm5(keys: ConfigKeys, text: int) -> int:
    vision = keys.section("vision_config", _QWEN)
    patch = vision.size("in_channels") * vision.size("temporal_patch_size") * vision.size("patch_size") ** 2
    blocks = vision.size("depth") * (4 * vision.hidden + 3 * vision.size("intermediate_size"))
    out = vision.size("out_hidden_size")
    merger = (
        vision.hidden * vision.size("spatial_merge_size") ** 2 + out + 3 * vision.size("projection_intermediate_size")
    )
    return (patch + blocks) * vision.hidden + merger * out


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", _gemma3, tied=True),
    "gemma4": Wrapper("gemma4_text", _gemma4, tied=True),
    "glm5_next": Wrapper("glm5_next_text", _glm5),
    "kimi_k25": Wrapper("deepseek_v3", _kimi, tied=True),
    "kimi_k3": Wrapper("kimi_k3_text", _kimi, text_alias="kimi_linear"),
    "llama4": Wrapper("llama4_text", _llama4, tied=None),
    "minimax_m3_vl": Wrapper("minimax_m3_vl_text", _minimax),
    "mistral3": Wrapper("mistral", _mistral3, tied=True),
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", _qwen2_5),
    "qwen2_vl": Wrapper("qwen2_vl_text", _qwen2),
    "qwen3_5": Wrapper("qwen3_5_text", _qwen3_5),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", _qwen3_5),
    "qwen3_vl": Wrapper("qwen3_vl_text", _qwen3),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", _qwen3),
    "qwen4": Wrapper("qwen4_text", _qwen3_5),
    "qwen4_moe": Wrapper("qwen4_moe_text", _qwen3_5),
}
