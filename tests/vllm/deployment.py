"""An elastic deployment of real vLLM servers, one for each rank, and clients that stream from them."""

import contextlib
import itertools
import json
import os
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.sglang.models import _save, prompt
from tests.vllm.servers import Server, free_port

LAYERS, EXPERTS, REDUNDANT = 3, 32, 16  # vLLM checks a joiner's own flags, so 3 ranks must divide their sum.
PROMPTS = [prompt(length) for length in (5, 40, 130)]
TOKENS = 24


def model(folder):
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    attention = {"num_hidden_layers": LAYERS, "num_key_value_heads": 2, "head_dim": 64}
    return _save(folder, "qwen3_moe", 0, attention | experts, num_experts=EXPERTS)


class Reply(NamedTuple):
    code: int
    text: str


def post(server, path, body):
    try:
        return Reply(200, server.call(path, body))
    except urllib.error.HTTPError as error:
        return Reply(error.code, error.read().decode())


def stream(server, ids, tokens=TOKENS):
    """Yields each token as it comes."""
    body = {"model": "model", "prompt": ids, "temperature": 0, "max_tokens": tokens, "ignore_eos": True}
    with server._open("/v1/completions", body | {"stream": True, "return_token_ids": True}) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield from json.loads(line[6:])["choices"][0]["token_ids"]


class Deployment(contextlib.ExitStack):
    def __init__(self, folder, checkpoint, *flags, parts="elastic", size=2):
        super().__init__()
        eplb = {"num_redundant_experts": REDUNDANT, "step_interval": 200, "window_size": 100, "use_async": False}
        self.folder, self.checkpoint, self.parts = folder, checkpoint, parts
        self.flags = [
            f"--tokenizer={os.environ['EEPLAN_VLLM_MODEL']}",
            "--kv-cache-memory-bytes=50000000",
            "--enable-expert-parallel",
            "--enable-eplb",
            f"--eplb-config={json.dumps(eplb | {'communicator': 'torch_gloo'})}",
            "--enable-elastic-ep",
            "--elastic-ep-max-dp-size=4",
            "--data-parallel-address=127.0.0.1",
            f"--data-parallel-rpc-port={free_port()}",
            *flags,
        ]
        self.ranks = {}
        self._logs = (folder / f"{number}.log" for number in itertools.count())
        self._pool = ThreadPoolExecutor(8)
        self.callback(self._pool.shutdown, wait=False)
        for rank in range(size):
            self.start(rank, size)

    def start(self, rank, size, *flags, **variables):
        flags = (*self.flags, f"--data-parallel-size={size}", f"--data-parallel-rank={rank}", *flags)
        variables = {"EEPLAN": self.parts, "PROBES": str(self.folder)} | variables
        self.ranks[rank] = self.enter_context(Server(next(self._logs), self.checkpoint, *flags, **variables))
        return self.ranks[rank]

    def start_joiner(self, rank, size, *flags, **variables):
        return self.start(rank, size, *flags, VLLM_ELASTIC_EP_SCALE_UP_LAUNCH="1", **variables)

    def ask(self, size, ranks, **body):
        """A future of each rank's reply."""
        body["new_data_parallel_size"] = size
        return [self._pool.submit(post, self.ranks[rank], "/scale_elastic_ep", body) for rank in ranks]

    def scale(self, size, ranks, **body):
        return [future.result() for future in self.ask(size, ranks, **body)]

    def status(self, rank=0):
        return json.loads(self.ranks[rank].call("/is_scaling_elastic_ep", {}))

    @contextlib.contextmanager
    def fault(self, rank, method, what):
        order = self.folder / f"{rank}.{method}"
        order.write_text(what)
        try:
            yield
        finally:
            order.unlink()

    def take_moved(self):
        """The expert slots that have crossed ranks in resizes since the last call."""
        path = self.folder / "moved"
        moved = len(path.read_text().splitlines()) if path.exists() else 0
        path.unlink(missing_ok=True)
        return moved

    def answers(self, rank=0):
        return [list(stream(self.ranks[rank], ids)) for ids in PROMPTS]


class Client(threading.Thread):
    """Streams one completion after another from a server, and asks again after a 503."""

    def __init__(self, server, expected, first):
        super().__init__(daemon=True)
        self.server = server
        self.cases = itertools.islice(itertools.cycle(zip(PROMPTS, expected, strict=True)), first, None)
        self.times = []  # For each completion, when its tokens came.
        self.right = self.turned_away = 0
        self.wrong = []
        self.stopping = threading.Event()
        self.start()

    def run(self):
        for ids, expected in self.cases:
            if self.stopping.is_set():
                return
            try:
                tokens = self._complete(ids)
            except Exception as error:
                if getattr(error, "code", None) == 503:
                    self.turned_away += 1
                else:
                    self.wrong.append(repr(error))
                time.sleep(0.02)
                continue
            if tokens == expected:
                self.right += 1
            else:
                self.wrong.append(tokens)

    def _complete(self, ids):
        tokens = []
        self.times.append([])
        for token in stream(self.server, ids):
            tokens.append(token)
            self.times[-1].append(time.monotonic())
        return tokens


class Traffic(contextlib.AbstractContextManager):
    """Two clients for each server."""

    def __init__(self, servers, expected):
        self.clients = [Client(server, expected, first) for server in servers for first in range(2)]

    def __exit__(self, *_):
        for client in self.clients:
            client.stopping.set()
        for client in self.clients:
            client.join(30)

    def go_on(self, seconds=120):
        """Whether every client ends two more completions in that time."""
        due = time.monotonic() + seconds
        goals = [client.right + 2 for client in self.clients]
        while any(client.right < goal for client, goal in zip(self.clients, goals, strict=True)):
            if time.monotonic() > due or self.wrong:
                return False
            time.sleep(0.05)
        return True

    @property
    def wrong(self):
        return [wrong for client in self.clients for wrong in client.wrong]

    @property
    def turned_away(self):
        return sum(client.turned_away for client in self.clients)

    def longest_gaps(self, since):
        """From one token of a client to its next, and the same within one completion."""

        def longest(runs):
            return max(late - early for run in runs for early, late in itertools.pairwise(run) if late > since)

        whole = [list(itertools.chain.from_iterable(client.times)) for client in self.clients]
        return longest(whole), longest(times for client in self.clients for times in client.times)
