"""Which releases of a framework a launch may be for.

The user's choice decides, and then an image's tag. Without either, it is every known release that has the launch's
flags. A refusal is an error only if it holds in each of them.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from eeplan._values import instance, one_of
from eeplan.errors import PlanError

RELEASES = {"vllm": ("0.33.0", "0.35.0"), "vllm-ascend": ("0.23.0", "0.35.0rc1"), "sglang": ("0.5.23", "1.0.1")}

# By framework and release, the flags that it no longer takes, and what to write instead.
REMOVED = {
    ("sglang", "1.0.1"): {
        "--enable-dp-attention": "--attn-dp-size in place of --dp-size",
        "--disable-cuda-graph": "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
        "--enable-flashinfer-allreduce-fusion": "--flashinfer-allreduce-fusion-backend auto",
        "--disable-fast-image-processor": "--image-processor-backend pil",
        "--monokernel-backend": "--enable-amd-monokernel or --enable-nvidia-megakernel",
        "--disable-outlines-disk-cache": "nothing in its place",
        "--show-time-cost": "nothing in its place",
        "--triton-attention-reduce-in-fp32": "nothing in its place",
    }
}
# Flags that tell a launch for a release before all the known ones.
_OUTDATED = {"sglang": ("--enable-deepep-moe", "--enable-ep-moe")}
_IMAGES = {
    "vllm": r"vllm(?:-openai)?:v",
    "vllm-ascend": r"vllm-ascend[:_]v",
    "sglang": r"sglang:v",
}


class Releases(NamedTuple):
    """`names` are known ones, oldest first, and `reason` says why these. `older` is the real one, if before all."""

    names: tuple[str, ...]
    reason: str = ""
    older: str = ""

    def __str__(self) -> str:
        return " and ".join(self.names)


def _numbers(version: str) -> tuple[int, ...]:
    found = re.match(r"v?(\d{1,4}(?:\.\d{1,4}){0,2})", version, re.ASCII)
    return tuple(map(int, found[1].split("."))) if found else ()


def checked(versions: Mapping[str, str] | None) -> dict[str, str]:
    if versions is not None and not isinstance(versions, Mapping):
        raise PlanError("versions must map frameworks to releases, as in {'sglang': '1.0.1'}", field="versions")
    for framework, version in (versions or {}).items():
        known = RELEASES[one_of("framework", framework, RELEASES)]
        if not _numbers(instance("version", version, str)):
            raise PlanError(
                f"{version!r} is not a release of {framework}", f"use {' or '.join(known)}", field="versions"
            )
    return dict(versions or {})


def _nearest(framework: str, version: str, reason: str) -> Releases:
    """The last known release that is not after `version`."""
    wanted = _numbers(version)
    before = [name for name in RELEASES[framework] if _numbers(name)[: len(wanted)] <= wanted]
    return Releases((before[-1],), reason) if before else Releases(RELEASES[framework][:1], reason, version)


def choose(framework: str, chosen: str | None, image: str, flags: Collection[str]) -> Releases:
    if chosen:
        return _nearest(framework, chosen, f"the nearest to {chosen}" if chosen not in RELEASES[framework] else "")
    if tag := re.search(_IMAGES[framework] + r"(\d{1,4}\.\d{1,4}\.\d{1,4})", image, re.ASCII):
        return _nearest(framework, tag[1], f"the nearest to the image's {tag[1]}")
    if outdated := [flag for flag in _OUTDATED.get(framework, ()) if flag in flags]:
        return Releases(RELEASES[framework][:1], f"the nearest to one that has {outdated[0]}", "older release")
    names = []
    reason = ""
    for name in RELEASES[framework]:
        if gone := [flag for flag in REMOVED.get((framework, name), ()) if flag in flags]:
            reason = f"as {name} has no {gone[0]}"
        else:
            names.append(name)
    return Releases(tuple(names), reason)
