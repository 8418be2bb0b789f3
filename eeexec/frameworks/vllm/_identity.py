"""What an engine's and a request's caches were computed from, read from vLLM's objects."""

import functools
import hashlib
import json
import logging
from typing import Any

from eeexec.errors import ExecError
from eeexec.frameworks._weights import fingerprint
from eeplan._handoff._offer import Identity, Medium
from eeplan._handoff._prompt import Prompt

log = logging.getLogger("vllm.eeplan")  # Under vLLM's name, so that its handlers and level apply.

_LONGEST = 200  # characters of a factor that are shown
_ROPE_SETTINGS = ("rope_parameters", "rope_scaling", "rope_theta")  # transformers 5 has all in the first


def identity_of(config: Any, weights_id: str | None) -> Identity:
    """Reads the checkpoint, unless there is a `weights_id`."""
    model = config.model_config
    rope = {name: getattr(model.hf_text_config, name, None) for name in _ROPE_SETTINGS}
    factors = {
        "weights": weights_id or _weights(config),
        "dtype": str(model.dtype),
        "kv_cache_dtype": str(config.cache_config.cache_dtype),
        "rope": json.dumps(rope["rope_parameters"] or rope, sort_keys=True, default=str),
    }
    return tuple((factor, _shown(value)) for factor, value in factors.items())


def _weights(config: Any) -> str:
    model = config.model_config
    if config.load_config.load_format == "dummy":
        return "dummy"
    try:
        if model.model_weights:  # They come from an object store, and `model` holds only their config.
            raise ExecError(f"{model.model_weights} is not on this host")
        return fingerprint(model.model, model.revision, config.load_config.download_dir)
    except ExecError as error:
        log.warning("Only the served name stands for the weights, since %s; give both sides a weights_id", error)
        return f"served as {model.served_model_name}"


def _shown(value: str) -> str:
    printable = value.encode("unicode_escape").decode()
    if len(printable) <= _LONGEST:
        return printable
    return f"{printable[:_LONGEST]}... ({hashlib.sha256(printable.encode()).hexdigest()[:16]})"


def prompt_of(request: Any, *, sees_media: bool) -> Prompt:
    token_ids = request.prompt_token_ids if request.prompt_embeds is None else []
    lora = request.lora_request
    adapter = _adapter(lora.lora_name, lora.lora_path, lora.lora_int_id) if lora else ""
    media = tuple(map(_medium, request.mm_features or ())) if sees_media else None
    return Prompt(token_ids, adapter, media)


def _medium(feature: Any) -> Medium:
    position = feature.mm_position
    what = ascii((feature.modality, feature.identifier, position.length))
    return Medium(position.offset, hashlib.sha256(what.encode()).hexdigest()[:32])


@functools.lru_cache(4096)
def _adapter(name: str, path: str, load: int) -> str:
    """`load` is vLLM's number for it, which is new when a name is unloaded and loaded again."""
    try:
        return fingerprint(path)
    except ExecError as error:
        log.warning("Only its name stands for the adapter %s, since %s", name, error)
        return name
