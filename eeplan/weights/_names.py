"""What a checkpoint's name says of it.

A name is a known one and then words that leave a shape as it is. Any other word, such as "distill", "lite" or "eagle",
may mean another network, so the name then says nothing.
"""

import re

from eeplan.weights._formats import PRECISIONS
from eeplan.weights._known import KNOWN

_MAX_LENGTH = 300
_SEPARATOR = re.compile(r"[-_.]+")
_PUBLISHER = re.compile(
    r"^(deepseek-ai|google|meta-llama|mistralai|moonshotai|minimaxai|nvidia|openai|qwen|zai-org)(_+|--)"
)
_TUNING = (
    r"instruct|it|chat|base|thinking|reasoning|hf|exp|preview|terminus|speciale|1m|v0|2\d(0[1-9]|1[0-2])|[01]\d[0-3]\d"
)
_QUANTISING = r"dynamic|static|block|channel|quantized|quarot|rot|(float)?mtp|c8|kv8?"
_HARMLESS = re.compile(f"{_TUNING}|{_QUANTISING}")


def _own_name(path: str) -> str:
    """The last part of a path or of a name on the hub. In the hub's cache, it is further up."""
    path = path.strip().lower().removesuffix("config.json")[-_MAX_LENGTH:]
    cached = re.search(r"models--[^/]*?--([^/]+)(/snapshots/[^/]+)?/*$", path)
    name = cached[1] if cached else path.rstrip("/").split("/")[-1]
    return _PUBLISHER.sub("", name).removeprefix("meta-")


def _words(text: str) -> list[str]:
    """Ascend's names add "c8", for an 8-bit cache, to the precision."""
    text = re.sub(r"(?<=a8)c8", "", text).replace("v0.1", "v0")
    return [word for word in _SEPARATOR.split(text) if word]


def _pattern(known_name: str) -> str:
    """It is free about separators: GLM5, glm_5 and GLM-5."""
    spaced = " ".join(re.findall(r"\d+|[a-z]+", known_name))
    between_numbers = re.sub(r"(?<=\d) (?=\d)", "[-_.]", spaced)
    return between_numbers.replace(" ", "[-_.]?") + r"(?=[-_.]|$)"


def precision(path: str) -> str:
    """The key of `PRECISIONS` that the name gives; empty if none. "w8a8-mxfp8" is mxfp8, and "gptq-int8" is int8."""
    words = [word for word in _words(_own_name(path)) if word in PRECISIONS]
    quantised = [word for word in words if PRECISIONS[word].experts]
    if "int4" in words and len(quantised) > 1:
        quantised.remove("int4")  # The other word says more: "gptq-int4".
    return (quantised or words or [""])[-1]


def known(path: str) -> str | None:
    """The key of `KNOWN` whose shape the name implies."""
    name = _own_name(path)
    letters = _SEPARATOR.sub("", name)
    candidates = [candidate for candidate in KNOWN if letters.startswith(_SEPARATOR.sub("", candidate))]
    for candidate in sorted(candidates, key=len, reverse=True):
        if found := re.match(_pattern(candidate), name):
            rest = _words(name[found.end() :])
            if all(word in PRECISIONS or _HARMLESS.fullmatch(word) for word in rest):
                return candidate
    return None
