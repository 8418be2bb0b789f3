"""One launch command as a value, and the layout that its settings describe."""

import functools
from typing import Any

import attrs

from eeplan._values import MAX_RANKS
from eeplan.deployment._arguments import Setting, brief, spell
from eeplan.deployment._finding import Finding, Kind, Severity, Unknown
from eeplan.deployment._flags import OWN_CONNECTOR
from eeplan.errors import PlanError
from eeplan.layout import Convention, Layout
from eeplan.model import Model


@attrs.frozen(cache_hash=True)
class Server:
    """`server["tp"]` is a setting's value, and raises `Unknown` if the script does not settle it.

    `role` is "prefill", "decode", or empty for a server on its own. A `local` one runs where its script does.
    """

    framework: Convention
    settings: tuple[tuple[str, Setting], ...]
    source: str
    line: int
    local: bool
    role: str = ""
    given_model: Model | None = None
    _by_name: dict[str, Setting] = attrs.field(
        init=False, eq=False, repr=False, default=attrs.Factory(lambda self: dict(self.settings), takes_self=True)
    )

    def __getitem__(self, name: str) -> Any:
        if self._by_name[name].problem:
            raise Unknown
        return self._by_name[name].value

    def get(self, name: str) -> Any:
        """The value, or None if it is not known or the framework has no such setting."""
        setting = self._by_name.get(name)
        return setting.value if setting and not setting.problem else None

    def gives(self, name: str) -> bool:
        return self._by_name[name].given

    def flag(self, name: str, value: Any = ...) -> str:
        """The setting as its user would write it, with its own value or another."""
        return spell(self._by_name[name].spelling, self[name] if value is ... else value)

    def replace(self, name: str, value: Any) -> "Server":
        changed = self._by_name | {name: Setting(value, self._by_name[name].spelling, given=True)}
        return attrs.evolve(self, settings=tuple(changed.items()))

    @property
    def where(self) -> str:
        return f"{self.source}:{self.line}" + f" ({self.role})" * bool(self.role)

    def finding(self, severity: Severity, kind: Kind, message: str) -> Finding:
        return Finding(severity, kind, self.where, message)

    @property
    def model(self) -> Model:
        if self.given_model is None:
            raise Unknown
        return self.given_model

    @property
    def kinds(self) -> set[str]:
        """The kinds of the model's cache groups."""
        if self.model.unmodelled:
            raise Unknown
        return {group.kind for group in self.model.groups}

    @property
    def mla(self) -> bool:
        return bool(self.kinds) and any(part.name == "latent" for group in self.model.groups for part in group.parts)

    @property
    def kv_heads(self) -> int:
        return max((g.heads for g in self.model.groups if g.kind != "state"), default=1) if self.kinds else 1

    @property
    def connector(self) -> str | None:
        """None without one. A class from another module is not the framework's, whatever it is called."""
        has_our_part = "kv" in (self.get("eeplan") or "").lower().replace(",", " ").split()
        if self.framework == "sglang":
            if self["role"] == "null":
                return None
            return OWN_CONNECTOR if has_our_part else brief(self["connector"])
        name, module = self["connector"], self["module"]
        is_replaced = has_our_part and not module and name in ("NixlConnector", "NixlPullConnector")
        if is_replaced or module.startswith("eeexec.frameworks.vllm"):
            return OWN_CONNECTOR
        if name and module and module.partition(".")[0] not in ("vllm", "vllm_ascend"):
            return brief(f"{module}.{name}")
        return "NixlConnector" if name == "NixlPullConnector" else name and brief(name)

    @property
    def speculates(self) -> bool:
        return bool(self["speculation"] or self.get("draft_tokens"))

    @property
    def attention_dp(self) -> int:
        """Into how many data-parallel groups SGLang cuts its `--tp-size`."""
        if self["attention_dp"] == 1 and self["dp_attention"]:
            return int(self["dp"])
        return int(self["attention_dp"])

    @property
    def tp(self) -> int:
        """How many ranks share the attention heads."""
        if self.framework != "sglang":
            return int(self["tp"])
        if self["tp"] % (self.attention_dp * self["pcp"]) or (self["prefill_cp"] and not self.gives("pcp")):
            raise Unknown
        return int(self["tp"] // (self.attention_dp * self["pcp"]))

    @property
    def block_size(self) -> int:
        """vllm-ascend overrides the flag under prefix caching or chunked prefill, unless the model is hybrid."""
        size: int = self["block_size"]
        if self.framework != "vllm-ascend" or size == 128 or not (self["prefix_caching"] or self["chunked_prefill"]):
            return size
        return size if "state" in self.kinds else 128

    def layout(self) -> Layout:
        """Its sizes alone. If they cannot hold the model, the `PlanError` starts with the setting at fault."""
        if self.framework == "sglang" and self["tp"] % (groups := self.attention_dp * self["pcp"]):
            raise PlanError(f"tp={self['tp']} cannot be cut into {groups} attention groups (dp x cp)", field="tp")
        layout = Layout(tp=self.tp, pp=self["pp"], pcp=self["pcp"], dcp=self["dcp"], convention=self.framework)
        if layout.ranks * (self.get("dp") or 1) > MAX_RANKS:
            raise PlanError(f"dp={self['dp']} makes more than {MAX_RANKS:,} ranks", field="dp")
        if self.given_model:
            _hold(layout, self.given_model)
        return layout

    def split(self) -> tuple[int, ...]:
        """How many of the main layers each pipeline stage has."""
        layout = Layout(pp=self["pp"], layer_split=self["layer_split"], convention=self.framework)
        return tuple(min(stage.stop, self.model.layers) - stage.start for stage in layout.stages(self.model))

    def paged_layout(self) -> Layout:
        """The whole layout. Under NIXL, vLLM deals tokens by the block unless told otherwise."""
        usual = self.framework == "sglang" or (self.connector == "NixlConnector" and not self.gives("interleave"))
        interleave = None if usual else self["interleave"]
        return attrs.evolve(self.layout(), layer_split=self.split(), block_size=self.block_size, interleave=interleave)


@functools.lru_cache(maxsize=256)
def _hold(layout: Layout, model: Model) -> None:
    if model.query_heads % layout.tp:
        raise PlanError(f"tp={layout.tp} does not divide the model's {model.query_heads} attention heads", field="tp")
    layout.stages(model)
    if not model.unmodelled:
        layout.shards(model)
