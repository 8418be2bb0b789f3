"""Time to first token on real vLLM servers behind a proxy, with our connector and with vLLM's NIXL connector.

Run it as `tests/vllm/run --benchmark`. The two pairs of servers take turns, and the other pair is stopped meanwhile,
because each idle worker of vLLM's NIXL connector keeps a core busy.

Prefill has the prompt in its prefix cache, so that its forward, which is the same for both and takes seconds on a CPU,
does not bury the difference. Decode never has: each request comes with a cache salt of its own. What a transfer adds
is decode's time to the first token, less that of the same server when it has the prompt cached and needs no transfer.
"""

import argparse
import json
import os
import signal
import statistics
import tempfile
import threading
import time
import urllib.request
import uuid
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from tests.vllm.servers import TO_PREFILL, Server, nixl_config

_SETTLE_SECONDS = 0.3
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Times(NamedTuple):
    total: float  # at the client
    decode: float  # from the proxy's second request
    token: int


class Proxy(ThreadingHTTPServer):
    """Asks prefill, then decode. It answers with decode's first token and the time that decode took."""

    request_queue_size = 128

    def __init__(self, prefill: Server, decode: Server) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.prefill, self.decode = prefill, decode
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self) -> None:
        for server in (self.prefill, self.decode):
            server.signal(signal.SIGSTOP)

    @contextmanager
    def running(self) -> Iterator[None]:
        for server in (self.prefill, self.decode):
            server.signal(signal.SIGCONT)
        time.sleep(_SETTLE_SECONDS)
        yield
        self.stop()

    def ask(self, prompt: list[int], salt: str, *, transfer: bool) -> Times:
        body = json.dumps({"prompt": prompt, "salt": salt, "transfer": transfer}).encode()
        start = time.perf_counter()
        with _direct.open(f"http://127.0.0.1:{self.server_port}/", body, timeout=600) as response:
            answer = json.load(response)
        return Times(time.perf_counter() - start, answer["seconds"], answer["token"])


class _Handler(BaseHTTPRequestHandler):
    server: Proxy

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        options = {"max_tokens": 1, "return_token_ids": False, "logprobs": 0, "return_tokens_as_token_ids": True}
        offer = None
        if asked["transfer"]:
            offer = self.server.prefill.complete(asked["prompt"], TO_PREFILL, **options)["kv_transfer_params"]
        start = time.perf_counter()
        answer = self.server.decode.complete(asked["prompt"], offer, cache_salt=asked["salt"], **options)
        seconds = time.perf_counter() - start
        token = int(answer["choices"][0]["logprobs"]["tokens"][0].removeprefix("token_id:"))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"seconds": seconds, "token": token}).encode())

    def log_message(self, *_: Any) -> None:
        pass


def launch(stack: ExitStack, logs: Path, transport: str | None) -> dict[str, Proxy]:
    flags = ["--max-model-len=2304", "--max-num-batched-tokens=2304", "--max-num-seqs=16", "--block-size=128"]
    proxies = {}
    for name in ("nixl", "eeplan"):
        servers = []
        for role, memory in (("kv_producer", 400_000_000), ("kv_consumer", 1_800_000_000)):
            config, variables = nixl_config(role), {}
            if name == "eeplan":  # The same flags, and the one switch.
                variables = {"EEPLAN": "kv"}
                config["kv_connector_extra_config"] = {"transport": transport} if transport else {}
            own = f"--kv-transfer-config={json.dumps(config)}", f"--kv-cache-memory-bytes={memory}"
            server = Server(logs / f"{name}-{role}.log", os.environ["EEPLAN_VLLM_MODEL"], *flags, *own, **variables)
            servers.append(stack.enter_context(server))
        proxies[name] = stack.enter_context(Proxy(*servers))
    return proxies


def turn(proxy: Proxy, prompt: list[int], at_once: int) -> tuple[list[Times], list[Times]]:
    """The times of `at_once` requests with a transfer, and then with decode's prefix cache."""
    salts = [uuid.uuid4().hex for _ in range(at_once)]
    with proxy.running(), ThreadPoolExecutor(at_once) as pool:
        with proxy.decode.counting() as tokens:
            fetched = list(pool.map(lambda salt: proxy.ask(prompt, salt, transfer=True), salts))
        if tokens["fetched"] < at_once * (len(prompt) - 1):
            raise RuntimeError(f"decode did not fetch the prompts: {tokens}")
        cached = list(pool.map(lambda salt: proxy.ask(prompt, salt, transfer=False), salts))
    return fetched, cached


def measure(proxies: dict[str, Proxy], length: int, at_once: int, rounds: int) -> None:
    prompt = [1000 + (7 * n + length) % 20_000 for n in range(length)]
    totals, added, tokens = defaultdict(list), defaultdict(list), set()
    for number in range(-1, rounds):  # The first warms up.
        for name in sorted(proxies, reverse=number % 2 == 1):
            fetched, cached = turn(proxies[name], prompt, at_once)
            tokens |= {times.token for times in fetched}
            if number >= 0:
                totals[name].append(statistics.fmean(times.total for times in fetched))
                legs = [statistics.fmean(times.decode for times in each) for each in (fetched, cached)]
                added[name].append(legs[0] - legs[1])
    if len(tokens) > 1:
        raise RuntimeError(f"the first tokens differ: {tokens}")
    print(f"| {length:,} | {at_once} | {_compare(totals)} | {_compare(added)} |", flush=True)


def _compare(seconds: dict[str, list[float]]) -> str:
    ours, theirs = (statistics.median(seconds[name]) for name in ("eeplan", "nixl"))
    return f"{1000 * ours:,.0f} | {1000 * theirs:,.0f} | {ours / theirs:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="for one request; 16 at a time get a third as many")
    parser.add_argument("--transport", help="ours; by default nixl, as for any server that named NixlConnector")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    args = parser.parse_args()
    with ExitStack() as stack:
        logs = args.logs or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        proxies = launch(stack, logs, args.transport)
        for proxy in proxies.values():
            proxy.prefill.wait_until_up()
            proxy.decode.wait_until_up()
            proxy.stop()
        print("Medians over the rounds, in ms.\n")
        print(
            "| Tokens | At once | First token: eeplan | NIXL | ratio | Added by the transfer: eeplan | NIXL | ratio |"
        )
        print("|---|---|---|---|---|---|---|---|")
        for at_once in (1, 16):
            for length in (257, 2049):
                measure(proxies, length, at_once, args.rounds if at_once == 1 else max(1, args.rounds // 3))


if __name__ == "__main__":
    main()
