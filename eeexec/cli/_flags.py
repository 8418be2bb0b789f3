"""The flags that commands share: the model and sizes, and the layouts of `transfer` and `rehearse`."""

import argparse
import math
import re
import sys
from fractions import Fraction
from typing import Any

import attrs

from eeexec._files import find_checkpoint, find_model
from eeplan import Layout, PlanError, kv
from eeplan._values import one_of, whole
from eeplan.kv._routes import MAX_TOKENS
from eeplan.weights import Checkpoint

_LAYOUT = (
    "KEY=VALUE,... of tp, pp, pcp, dcp, block_size (or block_size.GROUP), interleave, layer_split (31,30) "
    "and convention (vllm-ascend, vllm, sglang)"
)
_MULTIPLES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def tokens(text: str) -> int:
    """An argparse type. As in vLLM's flags, 32k is 32,000 and 32K is 32,768."""
    found = re.fullmatch(r"(?P<number>[\d_]{1,30}(?:\.\d{1,9})?) ?(?P<unit>[kKmM])", text.strip())
    try:
        return math.floor(Fraction(found["number"]) * _MULTIPLES[found["unit"]]) if found else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens; write 5000, 32k or 1M") from None


def gib(text: str) -> float:
    """An argparse type, for a size that is more than nothing."""
    found = re.fullmatch(r"(\d{1,7}(?:\.\d*)?|\.\d+) ?(gib)?", text.strip().lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size in GiB; write a number above 0, such as 80 or 79.6")
    return float(found[1])


def add_model(parser: argparse.ArgumentParser, required: bool = True) -> None:
    what = "a config.json, its folder, a Hugging Face name, or a preset such as deepseek-v3"
    parser.add_argument("--model", required=required, help=what)
    parser.add_argument(
        "--download", action="store_true", help="fetch the model's config from Hugging Face if it is not in the cache"
    )


def checkpoint(args: argparse.Namespace) -> Checkpoint | None:
    """What `--model` names, if it is given. What is taken from a name alone is said on standard error."""
    if args.model is None:
        return None
    found = find_checkpoint(args.model, download=args.download)
    _say(args, found.guess)
    return found


def _say(args: argparse.Namespace, guess: str) -> None:
    if guess:
        print(f"eeplan {args.command}: {guess}", file=sys.stderr)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--prefill", required=True, metavar="LAYOUT", help=_LAYOUT)
    parser.add_argument("--decode", required=True, metavar="LAYOUT", help="as --prefill")
    parser.add_argument("--tokens", required=True, type=tokens, help="the prompt's length, such as 5000 or 32k")
    parser.add_argument("--cached", type=tokens, default=0, metavar="TOKENS", help="decode's prefix hit")
    parser.add_argument("--draft", action="store_true", help="move the draft layers' cache too")
    parser.add_argument("--dtype", help="the cache's type where it is not the config's, such as fp8")
    parser.add_argument("--request-key", type=int, default=0, metavar="N", help="picks among replicas")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _number(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d{1,30}", text) else text


def _pairs(text: str) -> list[str]:
    """A comma or a space ends a pair only before a word, so that `layer_split=31,30` stays whole."""
    tight = re.sub(r"\s*=\s*", "=", text.strip())
    return [pair for pair in re.split(r"[,\s]+(?=[a-zA-Z]|$)", tight) if pair]


def _layout_fields(text: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    block_sizes = {}
    for pair in _pairs(text):
        name, equals, value = pair.partition("=")
        key, _, group = name.replace("-", "_").partition(".")
        if not equals or (group and key != "block_size"):
            raise PlanError(f"{pair!r} is not KEY=VALUE", "write, for instance, tp=8,dcp=2")
        one_of("key", key, attrs.fields_dict(Layout))
        is_repeated = group in block_sizes if group else key in fields
        if is_repeated:
            raise PlanError(f"{key} is given twice", "keep one")
        if group:
            block_sizes[group] = _number(value)
        elif key == "layer_split":
            fields[key] = [_number(layers) for layers in re.split(r"[,:+/\s]+", value.strip("()[]"))]
        else:
            fields[key] = _number(value)
    if block_sizes and "block_size" in fields:
        raise PlanError(
            "block_size is given both alone and by group", "give block_size.GROUP for every group", field="block_size"
        )
    if block_sizes:
        fields["block_size"] = block_sizes
    return fields


def _layout(flag: str, text: str) -> Layout:
    try:
        return Layout(**_layout_fields(text))
    except PlanError as error:
        raise error.within(flag) from None


def read(args: argparse.Namespace) -> tuple[kv.Routes, range]:
    """The routes and the tokens that the flags describe."""
    length = whole("--tokens", args.tokens, 1, MAX_TOKENS)
    cached = whole("--cached", args.cached, 0, length)
    whole("--request-key", args.request_key)
    sides = _layout("--prefill", args.prefill), _layout("--decode", args.decode)
    model, guess = find_model(args.model, download=args.download, dtype=args.dtype)
    _say(args, guess)
    return kv.plan_routes(model, *sides, draft=args.draft), range(cached, length)
