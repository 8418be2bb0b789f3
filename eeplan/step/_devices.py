"""What each device's MoE kernels can do, as data."""

from types import MappingProxyType
from typing import Any

import attrs

from eeplan._values import MAX_RANKS, instance, items, one_of
from eeplan.step._fields import MAX_TOKENS, flag, number, text, texts, word


@attrs.frozen(kw_only=True)
class Kernel:
    """A fused kernel that serves every step of a model, whatever its size and whatever limits MC2 has.

    `setting` is the `Config` field that asks for it: `fused_mc2=1`, `mega_moe` or `deepgemm`. If
    `draft_quantizations` names any, it takes only those of a draft model. With `tokens_per_rank` it has buffers
    of its own, which are sized for the main model's full batch, so that model must have experts.
    """

    setting: str = word("fused_mc2", "mega_moe", "deepgemm")
    max_ranks: int | None = number(None, 1, MAX_RANKS)
    draft_quantizations: tuple[str, ...] = texts()
    tokens_per_rank: int | None = number(None, 1, MAX_TOKENS)


def _kernels(kernels: Any) -> tuple[Kernel, ...]:
    return tuple(instance("kernels", kernel, Kernel) for kernel in items("kernels", kernels, 100))


@attrs.frozen(kw_only=True, repr=False)
class Device:
    """A device's limits. To override one: `attrs.evolve(DEVICES["a2"], mc2_tokens_per_rank=256)`.

    `all_to_all` says when all-to-all, not all-gather, serves a step that MC2 cannot: "always", "never",
    "ep>top_k" (more expert ranks than experts a token) or "world>top_k" (counting all pipeline stages).
    `fused_mc2` says that MC2 has fused forms, which share its limits. `kernels` are tried before MC2, in order.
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
    kernels: tuple[Kernel, ...] = attrs.field(default=(), converter=_kernels)

    def __repr__(self) -> str:
        shown = attrs.asdict(self, recurse=False)
        if not self.kernels:
            del shown["kernels"]
        return f"Device({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


_MXFP = ("w4a4mxfp", "w4a8mxfp", "w8a8mxfp")
_FUSED_MC2 = Kernel(setting="fused_mc2", max_ranks=32)
_MEGA_MOE = Kernel(setting="mega_moe", max_ranks=64, tokens_per_rank=16_384)
_A5_KERNELS = (
    Kernel(setting="deepgemm", draft_quantizations=("w4a8mxfp",)),
    attrs.evolve(_MEGA_MOE, draft_quantizations=_MXFP),
    Kernel(setting="mega_moe", draft_quantizations=_MXFP),  # A5 selects it on more ranks too, with MC2's buffers
)

_A2 = Device(
    name="a2", all_to_all="never", mc2=True, mc2_min_ranks=16, mc2_max_experts_per_rank=24, kernels=(_MEGA_MOE,)
)
_A3 = Device(name="a3", all_to_all="always", mc2=True, fused_mc2=True, kernels=(_MEGA_MOE,))
_A5 = Device(name="a5", all_to_all="world>top_k", mc2=True, kernels=_A5_KERNELS)
_A6 = attrs.evolve(_A2, name="a6", kernels=(_FUSED_MC2,))
_310P = Device(name="310p", all_to_all="never")


def _by_name(*devices: Device) -> MappingProxyType[str, Device]:
    return MappingProxyType({device.name: device for device in devices})


# Where vllm-ascend's releases differ for the same settings, these follow 0.23.
DEVICES = _by_name(_A2, _A3, _A5, _A6, _310P, Device(name="cuda", mmrs_max_tp=0), Device(name="cpu", mmrs_max_tp=0))

# The hardware profiles of vllm-ascend 0.35: A2 has gained the fused kernel, and A5 no longer counts pipeline stages.
PROFILES = _by_name(
    attrs.evolve(_A2, kernels=(_MEGA_MOE, _FUSED_MC2)),
    _A3,
    attrs.evolve(_A5, all_to_all="ep>top_k"),
    _A6,
    _310P,
)


def as_device(device: Device | str) -> Device:
    if isinstance(device, Device):
        return device
    return DEVICES[one_of("device", device.lower() if isinstance(device, str) else device, DEVICES)]
