"""What each device's MoE kernels can do, as data."""

from types import MappingProxyType

import attrs

from eeplan._values import MAX_RANKS, one_of
from eeplan.step._fields import MAX_TOKENS, flag, number, text, word


@attrs.frozen(kw_only=True)
class Device:
    """A device's limits. To override one: `attrs.evolve(DEVICES["a2"], mc2_tokens_per_rank=256)`.

    `all_to_all` says when all-to-all, not all-gather, serves a step that MC2 cannot: "always", "never",
    "ep>top_k" (more expert ranks than experts a token) or "world>top_k" (counting all pipeline stages).
    """

    name: str = text("custom")
    all_to_all: str = word("ep>top_k", "world>top_k", "always", "never")
    mc2: bool = flag()
    mc2_tokens_per_rank: int = number(512, 1, MAX_TOKENS)
    mc2_min_ranks: int = number(2, 1, MAX_RANKS)
    mc2_max_experts_per_rank: int | None = number(None, 1, MAX_TOKENS)
    fused_mc2: bool = flag()
    fused_max_ranks: int = number(32, 1, MAX_RANKS)
    mmrs_max_tp: int = number(8, 0, MAX_RANKS)
    flashcomm1_above: int = number(1000, 0, MAX_TOKENS)


DEVICES = MappingProxyType(
    {
        device.name: device
        for device in (
            Device(name="a2", all_to_all="never", mc2=True, mc2_min_ranks=16, mc2_max_experts_per_rank=24),
            Device(name="a3", all_to_all="always", mc2=True, fused_mc2=True),
            Device(name="a5", all_to_all="world>top_k", mc2=True),
            Device(name="310p", all_to_all="never"),
            Device(name="cuda", mmrs_max_tp=0),
            Device(name="cpu", mmrs_max_tp=0),
        )
    }
)


def as_device(device: Device | str) -> Device:
    if isinstance(device, Device):
        return device
    return DEVICES[one_of("device", device.lower() if isinstance(device, str) else repr(device), DEVICES)]
