"""One launch command as a value, and the layout that its settings describe."""

import functools
from typing import Any

import attrs

from eeplan import _parts
from eeplan._handoff._launch import is_replaced
from eeplan._values import MAX_RANKS
from eeplan.deployment._arguments import Setting, spell
from eeplan.deployment._finding import Finding, Kind, Severity, Unknown
from eeplan.deployment._flags import OPTIONS, OWN_CONNECTOR
from eeplan.deployment._gaps import brief
from eeplan.deployment._launch import Place
from eeplan.deployment._releases import RELEASES, Releases
from eeplan.errors import PlanError
from eeplan.layout import Convention, Layout
from eeplan.model import Model
from eeplan.weights import Checkpoint

_ASCEND_MODULES = {"mooncake_connector": "MooncakeConnectorV1", "mooncake_hybrid_connector": "MooncakeHybridConnector"}
_DTYPES = {"fp8_e4m3": "fp8", "half": "float16", "bf16": "bfloat16", "float": "float32"}
_MODELLED_DTYPES = (
    "float16", "bfloat16", "float32", "int8", "fp8", "fp8_e5m2", "fp8_ds_mla", "fp8_per_token_head",
    "int8_per_token_head",
)  # fmt: skip


@attrs.frozen(cache_hash=True, kw_only=True)
class Server:
    """`server["tp"]` is a setting's value, and raises `Unknown` if the script does not settle it.

    `role` is "prefill", "decode", or empty for a server on its own. `deployment` names the one that it belongs to,
    where the files hold several.
    """

    framework: Convention
    releases: Releases
    settings: tuple[tuple[str, Setting], ...]
    source: str = ""
    line: int = 0
    place: Place = attrs.Factory(Place)
    harness: str = ""
    is_on_npu: bool = False
    may_have_more_flags: bool = False
    role: str = ""
    deployment: tuple[str, ...] = ()
    checkpoint: Checkpoint | None = None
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

    def is_known(self, name: str) -> bool:
        return not self._by_name[name].problem

    def gives(self, name: str) -> bool:
        return self._by_name[name].given

    def flag(self, name: str, value: Any = ...) -> str:
        """The setting as its user would write it, with its own value or another."""
        return spell(self._by_name[name].spelling, self[name] if value is ... else value)

    def replace(self, name: str, value: Any) -> "Server":
        changed = self._by_name | {name: Setting(value, self._by_name[name].spelling, given=True)}
        return attrs.evolve(self, settings=tuple(changed.items()))

    def without(self, name: str) -> "Server":
        changed = self._by_name | {name: Setting(OPTIONS[self.framework][name].default, self._by_name[name].spelling)}
        return attrs.evolve(self, settings=tuple(changed.items()))

    @property
    def where(self) -> str:
        where = f"{self.source}:{self.line}"
        return f"{where} ({self.role})" if self.role else where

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
        has_our_part = "kv" in _parts.named(self.get("eeplan") or "")
        if self.framework == "sglang":
            if self["role"] == "null":
                return None
            return OWN_CONNECTOR if has_our_part else brief(self["connector"])
        name = self["connector"]
        module = self["module"]
        is_replaced_by_ours = has_our_part and is_replaced(name, module or None)
        if is_replaced_by_ours or module.startswith("eeexec.frameworks.vllm"):
            return OWN_CONNECTOR
        package = module.partition(".")[0]
        if name and package == "vllm_ascend":
            return _ASCEND_MODULES.get(module.split(".")[-1]) or brief(name)
        if name and package not in ("", "vllm"):
            return brief(f"{module}.{name}")
        if name == "NixlConnector" and self["nixl_mode"] == "push" and self.releases.names != RELEASES["vllm"][:1]:
            return "NixlPushConnector"
        if name == "NixlPullConnector":
            return "NixlConnector"
        return brief(name) if name else name

    @property
    def cache_dtype(self) -> str:
        """One name for each type that a cache can have; "auto" leaves it to the model."""
        name: str = self["dtype"] if self["cache_dtype"] == "auto" else self["cache_dtype"]
        return _DTYPES.get(name, name)

    @property
    def modelled_dtype(self) -> str | None:
        """The cache's type, if the launch sets one that `Model` knows."""
        is_known = self.get("cache_dtype") and self.get("dtype")
        return self.cache_dtype if is_known and self.cache_dtype in _MODELLED_DTYPES else None

    def role_flag(self, side: str) -> str:
        """What makes it that side."""
        vllm = "kv_producer" if side == "prefill" else "kv_consumer"
        return self.flag("role", side if self.framework == "sglang" else vllm)

    @property
    def dp_ranks(self) -> range:
        """The data-parallel ranks that this launch of vLLM starts, on all its nodes."""
        if (rank := self["dp_rank"]) is not None:
            return range(rank, rank + 1)
        local = self["dp"] if self["dp_local"] is None else self["dp_local"]
        return range(self["dp_start"], self["dp_start"] + local)

    @property
    def expert_ranks(self) -> int:
        """Over how many ranks the experts are dealt."""
        if self.framework == "sglang":
            return int(self["ep"] if self["all_to_all"] in ("none", "ascend_tp") else self["tp"])
        return int(self["tp"] * self["dp"] * self["pcp"]) if self["expert_parallel"] else 1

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
        """An NPU's default is 128. vllm-ascend insists on it under prefix caching or chunked prefill.

        It lets hybrids choose, and DeepSeek-V4 among three sizes.
        """
        size: int = self["block_size"]
        if self.framework == "sglang" and self.is_on_npu and not self.gives("block_size"):
            return 128
        if self.framework != "vllm-ascend" or size == 128:
            return size
        if not self["prefix_caching"] and not self["chunked_prefill"]:
            return size
        if self.kinds and any(group.name == "compressor" for group in self.model.groups):
            return size if size in (32, 64) else 32
        return size if self.kinds & {"state", "ring"} else 128

    def layout(self) -> Layout:
        """Its sizes alone. If they cannot hold the model, the `PlanError`'s field is the setting at fault."""
        if self.framework == "sglang" and self["tp"] % (groups := self.attention_dp * self["pcp"]):
            raise PlanError(f"tp={self['tp']} cannot be cut into {groups} attention groups (dp x cp)", field="tp")
        layout = Layout(tp=self.tp, pp=self["pp"], pcp=self["pcp"], dcp=self["dcp"], convention=self.framework)
        replicas = 1 if self.get("dp_attention") else self.get("dp") or 1
        if layout.ranks * replicas > MAX_RANKS:
            raise PlanError(f"dp={self['dp']} makes more than {MAX_RANKS:,} ranks", field="dp")
        if self.given_model:
            _hold(layout, self.given_model)
        return layout

    def split(self) -> tuple[int, ...]:
        """How many of the main layers each pipeline stage has."""
        layout = Layout(pp=self["pp"], layer_split=self["layer_split"], convention=self.framework)
        return tuple(min(stage.stop, self.model.layers) - stage.start for stage in layout.stages(self.model))

    def paged_layout(self) -> Layout:
        """The whole layout. With a connector, tokens are dealt by the block unless a flag says otherwise."""
        by_block = self.framework == "vllm-ascend" or self.connector == "NixlConnector"
        usual = self.framework == "sglang" or (by_block and not self.gives("interleave"))
        interleave = None if usual else self["interleave"]
        return attrs.evolve(self.layout(), layer_split=self.split(), block_size=self.block_size, interleave=interleave)


@functools.lru_cache(maxsize=256)
def _hold(layout: Layout, model: Model) -> None:
    if model.query_heads % layout.tp:
        raise PlanError(f"tp={layout.tp} does not divide the model's {model.query_heads} attention heads", field="tp")
    layout.stages(model)
    if not model.unmodelled:
        layout.shards(model)
