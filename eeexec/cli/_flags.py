"""The flags that `transfer` and `rehearse` share."""

import argparse
import re
from typing import Any

import attrs

from eeexec._files import load_model
from eeplan import Layout, PlanError, kv
from eeplan._values import one_of, whole
from eeplan.kv._routes import MAX_TOKENS

_LAYOUT = (
    "KEY=VALUE,... of tp, pp, pcp, dcp, block_size (or block_size.GROUP), interleave, layer_split (31,30) "
    "and convention (vllm-ascend, vllm, sglang)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a config.json, its folder, or a preset such as deepseek-v3")
    parser.add_argument("--prefill", required=True, metavar="LAYOUT", help=_LAYOUT)
    parser.add_argument("--decode", required=True, metavar="LAYOUT", help="as --prefill")
    parser.add_argument("--tokens", required=True, type=int, help="the prompt's length")
    parser.add_argument("--cached", type=int, default=0, metavar="TOKENS", help="decode's prefix hit")
    parser.add_argument("--draft", action="store_true", help="move the draft layers' cache too")
    parser.add_argument("--dtype", help="the cache's type where it is not the config's, such as fp8")
    parser.add_argument("--request-key", type=int, default=0, metavar="N", help="picks among replicas")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _number(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d{1,30}", text) else text


def _layout(flag: str, text: str) -> Layout:
    fields: dict[str, Any] = {}
    by_group = {}
    try:
        for pair in filter(None, re.split(r"[,\s]+(?=[a-zA-Z]|$)", re.sub(r"\s*=\s*", "=", text.strip()))):
            key, equals, value = pair.partition("=")
            key, _, group = key.replace("-", "_").partition(".")
            if not equals or (group and key != "block_size"):
                raise PlanError(f"{pair!r} is not KEY=VALUE", "write, for instance, tp=8,dcp=2")
            if group in by_group or (one_of("key", key, attrs.fields_dict(Layout)) in fields and not group):
                raise PlanError(f"{key} is given twice", "keep one")
            if group:
                by_group[group] = _number(value)
            elif key == "layer_split":
                fields[key] = [_number(n) for n in re.split(r"[,:+/\s]+", value.strip("()[]"))]
            else:
                fields[key] = _number(value)
        if by_group and fields.setdefault("block_size", by_group) is not by_group:
            raise PlanError(
                "block_size is given both alone and by group",
                "give block_size.GROUP for every group",
                field="block_size",
            )
        return Layout(**fields)
    except PlanError as error:
        raise error.within(flag) from None


def read(args: argparse.Namespace) -> tuple[kv.Routes, range]:
    """The routes and the tokens that the flags describe."""
    tokens = whole("--tokens", args.tokens, 1, MAX_TOKENS)
    cached = whole("--cached", args.cached, 0, tokens)
    whole("--request-key", args.request_key)
    sides = _layout("--prefill", args.prefill), _layout("--decode", args.decode)
    return kv.plan_routes(load_model(args.model, dtype=args.dtype), *sides, draft=args.draft), range(cached, tokens)
