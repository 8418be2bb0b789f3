"""Recipes that hold a launch as a table, which a harness of another project turns into commands."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from eeplan.deployment._forms import _containers
from eeplan.deployment._forms._data import Document, at, exports, flags_of, line_of, listed, mapping, quoted, text_of
from eeplan.deployment._launch import MAX_SERVERS, SIDES
from eeplan.errors import PlanError
from eeplan.weights import Checkpoint

_TABLES = {"sglang_config": "sglang", "vllm_config": "vllm"}


class RecipeServer(NamedTuple):
    """One server. Those of one `node` share a machine; one that `spans_nodes` is spread by the harness."""

    node: str
    name: str
    command: _containers.Container
    image: str = ""
    spans_nodes: bool = False


def workers(recipe: Mapping[Any, Any]) -> list[RecipeServer]:
    """Empty if it is no recipe."""
    return [*_srt_slurm(recipe), *_external_dp(recipe)]


def _srt_slurm(recipe: Mapping[Any, Any]) -> Iterator[RecipeServer]:
    """A table of flags for each side, which it starts under Dynamo."""
    backend = mapping(recipe.get("backend"))
    for table, program in _TABLES.items():
        for mode, flags in mapping(backend.get(table)).items():
            if not mapping(flags):
                continue
            words = ["python", "-m", f"dynamo.{program}", *flags_of(flags, program)]
            if model := _model_name(mapping(recipe.get("model")), flags):
                words += ["--model", model]
            if mode in SIDES:
                words += ["--disaggregation-mode", mode]
            if program == "vllm" and not backend.get("connector", "nixl"):
                words += ["--connector", "none"]
            command = _containers.Container(
                text=shlex.join(words),
                line=line_of(mode),
                prelude=exports(quoted(backend.get(f"{mode}_environment"))),
                has_unread_environment=True,
            )
            yield RecipeServer(str(mode), "", command, text_of(at(recipe, "model", "container")), spans_nodes=True)


def _model_name(model: Mapping[Any, Any], flags: Mapping[Any, Any]) -> str:
    """Its path is often a cluster's own alias. The served name then tells the family, though not the precision."""
    path = text_of(model.get("path"))
    served = f"{text_of(flags.get('served-model-name'))}-{text_of(model.get('precision'))}".rstrip("-")
    return next(filter(Checkpoint.named, (path, served)), path)


def _external_dp(recipe: Mapping[Any, Any]) -> Iterator[RecipeServer]:
    """vllm-ascend's: a template for each node, filled in for each of the node's data-parallel ranks."""
    nodes = zip(map(mapping, listed(recipe.get("config"))), map(mapping, listed(recipe.get("templates"))), strict=False)
    for index, (node, template) in enumerate(nodes):
        arguments = listed(template.get("server_cmd_template"))
        for rank in range(_size(node, "dp_size_local", 1) if arguments else 0):
            variables = quoted({"MODEL": recipe.get("model"), "NODE_INDEX": index, **_rank_variables(node, rank)})
            variables["DP_ADDRESS"] = _containers.kubernetes_word(text_of(node.get("dp_address")), ())
            environment = variables | _containers.kubernetes_environment(template, {})
            container = {"command": ["vllm", "serve", text_of(recipe.get("model"))], "args": arguments}
            yield RecipeServer(str(index), str(rank), _containers.kubernetes(container, environment, {}))


def _size(node: Mapping[Any, Any], key: str, default: int, largest: int = MAX_SERVERS) -> int:
    size = node.get(key, default)
    if type(size) is not int or not 0 <= size <= largest:
        raise PlanError(f"a recipe's {key} is not a whole number up to {largest}", "mend it", field="scripts")
    return size


def _rank_variables(node: Mapping[Any, Any], rank: int) -> dict[str, object]:
    sizes = {f"{name.upper()}_SIZE": _size(node, f"{name}_size", 1) for name in ("dp", "tp", "cp", "sp", "pp")}
    devices = min(sizes["TP_SIZE"] * sizes["CP_SIZE"] * sizes["SP_SIZE"] * sizes["PP_SIZE"], MAX_SERVERS)
    first_port = _size(node, "port_start", 0, largest=65535)
    first_rank = _size(node, "dp_rank_start", 0)
    return {
        **sizes,
        "PORT_START": first_port,
        "PORT": first_port + rank,
        "DP_SIZE_LOCAL": _size(node, "dp_size_local", 1),
        "DP_RANK_START": first_rank,
        "DP_RANK": first_rank + rank,
        "LOCAL_RANK": rank,
        "DP_RPC_PORT": node.get("dp_rpc_port"),
        "VISIBLE_DEVICES": ",".join(map(str, range(rank * devices, (rank + 1) * devices))),
    }


def variants(document: Document) -> list[Document]:
    """The jobs of one of srt-slurm's files: its `base` under each override. Any other document is its own only one."""
    data = mapping(document.data)
    changes: dict[str, object] = {}
    for key, change in data.items():
        if str(key).startswith("override_"):
            changes[key] = change
        elif str(key).startswith("zip_override_"):
            count = min(_longest_list(change), MAX_SERVERS)
            changes |= {f"{key}[{number}]": _pick(change, number) for number in range(count)}
    if "base" not in data or not changes:
        return [document]
    return [
        document._replace(data=_merged(data["base"], change), section=(*document.section, name))
        for name, change in {"base": {}, **changes}.items()
    ]


def _longest_list(value: object) -> int:
    if isinstance(value, list):
        return len(value)
    return max(map(_longest_list, mapping(value).values()), default=1)


def _pick(value: object, number: int) -> object:
    """Each list gives its item of that number. A list of one holds for every number."""
    if isinstance(value, Mapping):
        return {key: _pick(item, number) for key, item in value.items()}
    if isinstance(value, list) and value:
        return value[min(number, len(value) - 1)]
    return value


def _merged(base: object, change: object) -> object:
    """A null removes its key."""
    if not isinstance(base, Mapping) or not isinstance(change, Mapping):
        return change
    changed = {key: _merged(base.get(key), value) for key, value in change.items()}
    kept = {key: value for key, value in base.items() if key not in change}  # So a changed key has its new line.
    return {key: value for key, value in (kept | changed).items() if value is not None}
