"""One way to lay a model out, with what it leaves for the cache."""

import attrs

from eeplan.layout import Layout
from eeplan.views import Record

GIB = 2**30


@attrs.frozen(kw_only=True)
class Candidate:
    """`dp` copies of `layout`, whose routed experts are dealt over `ep` ranks of each stage.

    `weight_bytes` are the fullest rank's, and `expert_bytes` the routed experts among them. `kv_bytes` is what that
    rank has left. `kv_tokens` is what one dp rank can cache, or None if the model's cache is not modelled.
    `prefill` and `decode` are the connectors that take the layout as that side.
    """

    layout: Layout
    dp: int
    ep: int
    weight_bytes: int
    expert_bytes: int
    kv_bytes: int
    kv_tokens: int | None
    prefill: tuple[str, ...]
    decode: tuple[str, ...]

    @property
    def sizes(self) -> dict[str, int]:
        layout = self.layout
        return {"tp": layout.tp, "pp": layout.pp, "dp": self.dp, "ep": self.ep, "pcp": layout.pcp, "dcp": layout.dcp}

    @property
    def total_kv_tokens(self) -> int | None:
        """Over all dp ranks. One request cannot use more than one's."""
        return None if self.kv_tokens is None else self.dp * self.kv_tokens

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.sizes.items() if size > 1 or name == "tp")

    def _record(self) -> Record:
        return {
            **self.sizes,
            "weight_bytes": self.weight_bytes,
            "expert_bytes": self.expert_bytes,
            "kv_bytes": self.kv_bytes,
            "kv_tokens": self.kv_tokens,
            "total_kv_tokens": self.total_kv_tokens,
            "prefill": ", ".join(self.prefill),
            "decode": ", ".join(self.decode),
        }
