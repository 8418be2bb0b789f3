"""Real SGLang servers on loopback, and the two requests that SGLang's router makes for prefill and decode."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}
# In float32, rounding does not decide between near ties, however a prompt is batched.
FLAGS = ["--host=127.0.0.1", "--device=cpu", "--dtype=float32", "--attention-backend=torch_native"]
FLAGS += ["--max-total-tokens=4096", "--disable-overlap-schedule", "--sleep-on-idle", "--skip-tokenizer-init"]
FLAGS += ["--admin-api-key=test"]  # for /pause_generation
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer test"}

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ports = itertools.count(21_000, 50)  # With DP attention, a server also takes some from its own port + 233.
_rooms = itertools.count(1)
background = ThreadPoolExecutor(64)


class RequestError(Exception):
    """A server's answer to a request that failed."""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"not true after {seconds} s")
        time.sleep(0.1)


def _free_port():
    while True:
        port = next(_ports)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Server(contextlib.AbstractContextManager):
    """It starts in the background; the first request waits for it. `parts` is the value of EEPLAN."""

    def __init__(self, log, model, *flags, parts="", ranks=1, environment=None):
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        self._up = False
        command = [os.environ["EEPLAN_SGLANG_PYTHON"], "-m", "sglang.launch_server", f"--model-path={model}"]
        command += [f"--port={port}", *FLAGS, *flags]
        cores = sorted(os.sched_getaffinity(0))
        variables = os.environ | ENVIRONMENT | {"EEPLAN": parts} | (environment or {})
        variables["PYTHONPATH"] = f"{Path(__file__).parent / 'shims'}:{os.environ['EEPLAN_SGLANG_SITE']}"
        if ranks > 1:
            variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(str(cores[n % len(cores)]) for n in range(ranks))
        with log.open("w") as out:
            self.process = subprocess.Popen(command, env=variables, stdout=out, stderr=out, start_new_session=True)

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def __exit__(self, *_):
        self.kill()

    def _is_up(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the server ended; {self.log} says:\n{self.log.read_text()[-4000:]}")
        self._up = self._up or "ready to roll" in self.log.read_text()
        return self._up

    def wait(self):
        until(lambda: self._up or self._is_up(), 900)
        return self

    def call(self, path, body=None):
        self.wait()
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, HEADERS)
        try:
            with _direct.open(request, timeout=200) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            raise RequestError(error.read().decode()) from None

    def generate(self, prompt, new_tokens=8, **fields):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return json.loads(self.call("/generate", {"input_ids": prompt, "sampling_params": sampling} | fields))


class Prefill(Server):
    def __init__(self, log, model, *flags, backend="mooncake_tcp", bootstrap_port=None, **options):
        self.bootstrap_port = bootstrap_port or _free_port()
        mode = ["--disaggregation-mode=prefill", f"--disaggregation-transfer-backend={backend}"]
        super().__init__(log, model, *mode, f"--disaggregation-bootstrap-port={self.bootstrap_port}", *flags, **options)

    def new_room(self):
        """The fields that pair a request on this server with one on a decode server."""
        return {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.bootstrap_port, "bootstrap_room": next(_rooms)}


class Decode(Server):
    def __init__(self, log, model, *flags, backend="mooncake_tcp", **options):
        mode = ["--disaggregation-mode=decode", f"--disaggregation-transfer-backend={backend}"]
        super().__init__(log, model, *mode, *flags, **options)


def generate(prefill, decode, prompt, new_tokens=8, **fields):
    """Decode's answer, once both servers have answered."""
    prefill.wait()
    fields |= prefill.new_room()
    decode.wait()
    first = background.submit(prefill.generate, prompt, new_tokens, **fields)
    answer = decode.generate(prompt, new_tokens, **fields)
    first.result()
    return answer
