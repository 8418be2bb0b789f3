"""Serve a MoE model on 2 engines, then 4, then 3, under traffic, and compare its tokens with a run on 2 alone."""

import argparse
import importlib.util
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from huggingface_hub import snapshot_download

from eeexec.errors import ExecError
from eeplan import PlanError
from examples.engine import launch
from examples.engine.checkpoint import GRANITE, write_tiny
from examples.engine.cluster import Cluster
from examples.engine.scenario import Traffic, agreement, prompts, resize_under_traffic, tokenizer


def find_model(name: str, stack: ExitStack) -> str:
    """The folder of "tiny", of a Hugging Face model, or the one named."""
    if name == "tiny":
        return write_tiny(stack.enter_context(tempfile.TemporaryDirectory()))
    if Path(name).is_dir():
        return name
    try:
        return snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])
    except (ValueError, OSError) as error:
        raise PlanError(f"model={name!r} is no folder, and did not download; check the name ({error})") from error


def main(args: argparse.Namespace, stack: ExitStack) -> int:
    if args.ray and not importlib.util.find_spec("ray"):
        raise PlanError("--ray needs Ray; pip install ray")
    model = find_model(args.model, stack)
    if args.ray and not launch.isolated():  # The model is on disk by now, so no network is needed.
        return launch.run_isolated(["-m", "examples.engine", *sys.argv[1:], "--model", model])
    launcher = stack.enter_context(closing(launch.RayActors() if args.ray else launch.Processes()))
    with Cluster(model, 2, launcher=launcher) as cluster:
        fixed = Traffic(cluster, prompts(model), args.tokens).finish()
    with Cluster(model, 2, launcher=launcher) as cluster:
        requests = resize_under_traffic(Traffic(cluster, prompts(model), args.tokens), kill=args.kill)
    print(*cluster.notices, sep="\n")
    if words := tokenizer(model):
        for request in requests[: len(fixed)]:
            print(repr(words.decode(request.tokens)))
    same, shared, tokens = agreement(requests, fixed)
    print(f"{sum(request.done for request in requests)} of {len(requests)} requests finished")
    print(f"{same} equal the fixed run's; {shared} of {tokens} tokens come before any difference")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m examples.engine", description=__doc__)
    parser.add_argument("--model", default=GRANITE, help="a Granite MoE by name or folder, or 'tiny' for a random one")
    parser.add_argument("--tokens", type=int, default=16, help="tokens a request (default: 16)")
    parser.add_argument("--kill", action="store_true", help="also kill rank 0 at size 4, and replace it")
    parser.add_argument("--ray", action="store_true", help="use Ray actors, in a network namespace with loopback alone")
    try:
        with ExitStack() as resources:
            sys.exit(main(parser.parse_args(), resources))
    except (PlanError, ExecError, OSError) as error:
        parser.exit(2 if isinstance(error, PlanError) else 1, f"{parser.prog}: {error}\n")
