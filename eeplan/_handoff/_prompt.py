"""Everything in a request that its cache depends on, and how much of an offer fits it."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from eeplan._handoff._offer import Medium, Offer


class Prompt(NamedTuple):
    token_ids: Sequence[int]  # empty if any of it is given as embeddings
    adapter: str = ""
    media: tuple[Medium, ...] | None = ()  # None on an engine that is never given any, and so takes prefill's word

    def digest(self, tokens: int) -> str:
        return hashlib.sha256(ascii(self.adapter).encode() + array("q", self.token_ids[:tokens])).hexdigest()

    def media_within(self, tokens: int) -> tuple[Medium, ...]:
        return tuple(medium for medium in self.media or () if medium.offset < tokens)


class UsablePrefix(NamedTuple):
    tokens: int
    reason: str = ""  # why that is not the whole offer


def fit(offer: Offer, prompt: Prompt, *, rewinds: bool) -> UsablePrefix:
    """The tokens of `offer` that `prompt` may use."""
    room = len(prompt.token_ids) if rewinds else len(prompt.token_ids) - 1
    if offer.tokens > room or offer.prompt != prompt.digest(offer.tokens):
        return UsablePrefix(0, "eeplan.prompt is for another prompt or adapter; send both instances the same request")
    if prompt.media is None:
        return UsablePrefix(offer.tokens)
    differing = set(offer.media) ^ set(prompt.media_within(offer.tokens))
    if not differing:
        return UsablePrefix(offer.tokens)
    first = min(min(differing).offset, offer.tokens)
    reason = (
        f"eeplan.media has another image, sound or video at token {first}; send both instances the same request, "
        "with a uuid for each item if either has both prefix caching and the processor cache off"
    )
    return UsablePrefix(first if rewinds else 0, reason)
