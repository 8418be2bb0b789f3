"""An offer, and its form in `kv_transfer_params`, which passes through a proxy and may come from a client."""

import functools
import hmac
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from eeplan import serialize
from eeplan._values import brief, instance, items, one_of, seconds, whole
from eeplan.errors import PlanError
from eeplan.layout import Layout

Address = tuple[str, int]
Tables = Sequence[Sequence[int]]  # A block table for each of the engine's cache groups.
Identity = tuple[tuple[str, str], ...]  # (factor, value): what two engines must agree on

_VERSION = 2
_MOST_RANKS = 1024
_MOST_BLOCKS = 2**22
_MOST_MEDIA = 2**16

_dumps = functools.lru_cache(32)(serialize.dumps)
_loads = functools.lru_cache(32)(serialize.loads)


class Medium(NamedTuple):
    """An image, a sound or a video whose tokens begin at `offset`."""

    offset: int
    digest: str


class Offer(NamedTuple):
    """The first `tokens` of a prompt, which a prefill instance holds under `name`."""

    name: str
    prompt: str  # a digest of the token ids and the adapter
    media: tuple[Medium, ...]
    tokens: int
    blocks: Tables
    layout: Layout
    senders: tuple[Address, ...]
    identity: Identity
    lease: float  # seconds

    def params(self, engine_id: str, request_id: str, secret: str | None, *, alone: bool = True) -> dict[str, Any]:
        """As `kv_transfer_params`. Unless it is `alone`, another connector writes the keys that proxies know."""
        ours = {
            "version": _VERSION,
            "name": self.name,
            "prompt": self.prompt,
            "media": [list(medium) for medium in self.media],
            "layout": _dumps(self.layout),
            "senders": [list(address) for address in self.senders],
            "identity": [list(factor) for factor in self.identity],
            "lease": self.lease,
        }
        if secret is not None:
            ours["signature"] = self._signature(secret)
        extent = {"remote_block_ids": [list(table) for table in self.blocks], "remote_num_tokens": self.tokens}
        if not alone:
            return {"eeplan": ours | extent}
        host, port = self.senders[0]
        for_proxies = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": engine_id,
            "remote_request_id": request_id,
            "remote_host": host,
            "remote_port": port,
        }
        return {**for_proxies, **extent, "eeplan": ours}

    @classmethod
    def read(cls, params: dict[str, Any], secret: str | None) -> "Offer":
        """With a `secret`, only an offer that an instance with the same secret made, unchanged."""
        ours = params.get("eeplan")
        if not isinstance(ours, dict):
            raise PlanError(
                f"eeplan={brief(ours)} is not an offer",
                "pass on all that an EeplanConnector returns",
                field="eeplan",
            )
        one_of("eeplan.version", ours.get("version"), [_VERSION])
        extent = ours if is_beside_another(params) else params
        offer = cls(
            name=_text("name", ours.get("name"), "[0-9a-f]", 64),
            prompt=_text("prompt", ours.get("prompt"), "[0-9a-f]", 64),
            media=tuple(map(_medium, items("eeplan.media", ours.get("media"), _MOST_MEDIA))),
            tokens=_number("remote_num_tokens", extent.get("remote_num_tokens"), 1),
            blocks=[_table(table) for table in items("remote_block_ids", extent.get("remote_block_ids"), 256)],
            layout=instance("eeplan.layout", _loads(_text("layout", ours.get("layout"), ".", 8192)), Layout),
            senders=tuple(map(_address, items("eeplan.senders", ours.get("senders"), _MOST_RANKS))),
            identity=tuple(map(_factor, items("eeplan.identity", ours.get("identity"), 64))),
            lease=seconds("eeplan.lease", ours.get("lease")),
        )
        if len(offer.senders) != offer.layout.ranks:
            raise PlanError(
                f"eeplan.senders has {len(offer.senders)} addresses", f"give {offer.layout.ranks}, one for each rank"
            )
        if secret is None:
            return offer
        if not hmac.compare_digest(ascii(ours.get("signature")), ascii(offer._signature(secret))):
            raise PlanError("eeplan.signature is wrong or missing", "give both sides one secret, and change no offer")
        return offer

    def _signature(self, secret: str) -> str:
        plain = self._replace(blocks=[list(table) for table in self.blocks], lease=float(self.lease))._asdict()
        message = json.dumps(plain | {"layout": _dumps(self.layout)})
        return hmac.digest(b"offer " + secret.encode(errors="surrogatepass"), message.encode(), "sha256").hex()


def is_beside_another(params: dict[str, Any]) -> bool:
    """Whether the keys outside `eeplan` are another connector's offer of the same blocks."""
    ours = params.get("eeplan")
    return isinstance(ours, dict) and "remote_block_ids" in ours


def _text(name: str, value: Any, letters: str, most: int) -> str:
    if not isinstance(value, str) or not re.fullmatch(f"{letters}{{1,{most}}}", value, re.ASCII):
        raise PlanError(f"eeplan.{name}={brief(value)} is not what prefill returned", "pass that on unchanged")
    return value


def _number(name: str, value: Any, least: int = 0, most: int = 2**31) -> int:
    """A proxy that speaks protobuf turns every number into a float."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return whole(name, value, least, most)


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise PlanError(f"eeplan.{name} has {brief(value)}, which is not a pair", "pass the offer on unchanged")
    return value[0], value[1]


def _table(table: Any) -> list[int]:
    return [_number("remote_block_ids", block) for block in items("remote_block_ids", table, _MOST_BLOCKS)]


def _address(value: Any) -> Address:
    host, port = _pair("senders", value)
    return _text("senders' host", host, r"[\w.:%-]", 253), _number("eeplan.senders' port", port, 1, 65535)


def _medium(value: Any) -> Medium:
    offset, digest = _pair("media", value)
    return Medium(_number("eeplan.media's offset", offset), _text("media's digest", digest, "[0-9a-f]", 64))


def _factor(value: Any) -> tuple[str, str]:
    factor, setting = _pair("identity", value)
    return _text("identity", factor, "[ -~]", 64), _text("identity", setting, "[ -~]", 1024)
