"""A connector's options, and the transport that follows from them."""

from typing import Any

import attrs

from eeplan._values import deadline, instance, of_type, one_of, within
from eeplan.errors import PlanError

TRANSPORTS = ("torch", "mooncake", "nixl")
LONGEST_HOLD_SECONDS = 3600.0  # however often it is renewed

# One-sided engines, best first. They need no communicator for each pair of ranks, and no kernel to receive.
_PREFERRED = {"cuda": ("nixl", "mooncake"), "npu": ("mooncake",)}
# What vLLM's NIXL connector calls them, so that its configuration carries over.
_ALIASES = {"kv_lease_duration": "hold_timeout"}


def _secret(_: Any, field: Any, value: Any) -> None:
    if value is not None and (not isinstance(value, str) or not value):
        raise PlanError(f"{field.name} is empty or not text", "give a string that is hard to guess")


@attrs.frozen(kw_only=True)
class Options:
    """`Sender` and `Receiver` check what is only passed on to them."""

    transport: str | None = None
    push: bool | None = None
    port: int = attrs.field(default=0, validator=within(0, 65535))
    timeout: float = attrs.field(default=60.0, validator=deadline)
    hold_timeout: float = attrs.field(default=30.0, validator=deadline)
    staging_bytes: int | None = None
    secret: str | None = attrs.field(default=None, validator=_secret, repr=False)
    weights_id: str | None = attrs.field(default=None, validator=attrs.validators.optional(of_type(str)))
    draft: bool = attrs.field(default=True, validator=of_type(bool))

    def __attrs_post_init__(self) -> None:
        if self.transport is not None:
            one_of("transport", self.transport, TRANSPORTS)

    @classmethod
    def read(cls, extra: Any, secret: str | None = None) -> "Options":
        """From `kv_connector_extra_config`. `secret` is for one that has none."""
        given = {"secret": secret}
        for key, value in instance("kv_connector_extra_config", extra, dict).items():
            field = one_of("kv_connector_extra_config's key", _ALIASES.get(key, key), attrs.fields_dict(cls))
            given[field] = value
        return cls(**given)  # type: ignore[arg-type]

    def transports(self, device: str, *, may_register: bool = True) -> tuple[str, ...]:
        """Use the first that is installed. An engine registers the cache's memory, so it must hear of a sleep."""
        if self.transport is not None:
            return (self.transport,)
        engines = _PREFERRED.get(device, ()) if may_register else ()
        return (*engines, "torch")
