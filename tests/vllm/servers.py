"""Real vLLM servers on loopback, and the two requests that vLLM's disaggregation proxies make."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

REAL_SERVERS = [
    pytest.mark.opt_in,
    pytest.mark.timeout(1800),
    pytest.mark.skipif("EEPLAN_VLLM_MODEL" not in os.environ, reason="run by tests/vllm/run"),
]
PREFILL_BLOCK, DECODE_BLOCK = 128, 32
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("EEPLAN_VLLM_PATH")])),
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /sleep and /wake_up
}
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def transfer_config(role, **extra):
    return {
        "kv_connector": "EeplanConnector",
        "kv_connector_module_path": "eeexec.frameworks.vllm.connector",
        "kv_role": role,
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": extra,
    }


def connector(role, **extra):
    return "--kv-transfer-config", json.dumps(transfer_config(role, **extra))


def nixl_config(role):
    return {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"not true after {seconds} s")
        time.sleep(0.2)


class Server(contextlib.AbstractContextManager):
    """It starts in the background; the first request waits for it."""

    def __init__(self, log, model, *flags, **variables):
        port = free_port()
        variables = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())} | variables
        self.url, self.log, self._up = f"http://127.0.0.1:{port}", log, False
        # `vllm serve` itself wants a distribution named vllm.
        command = [os.environ["EEPLAN_VLLM_PYTHON"], "-m", "vllm.entrypoints.launchers.api_server.entry"]
        command += [f"--model={model}"]
        command += ["--host=127.0.0.1", f"--port={port}", "--served-model-name=model", "--enforce-eager"]
        # In float32, rounding does not decide between near ties, however a prompt is batched.
        command += ["--dtype=float32", "--max-model-len=1024", "--max-num-batched-tokens=1024", "--max-num-seqs=8"]
        command += ["--kv-cache-memory-bytes=300000000"]
        with log.open("w") as out:
            self._process = subprocess.Popen(
                [*command, *flags],
                env=os.environ | ENVIRONMENT | variables,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def kill(self):
        if self._process.returncode is None:
            self.signal(signal.SIGKILL)
            self._process.wait()

    def __exit__(self, *_):
        self.kill()

    def _healthy(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"the server ended; {self.log} says:\n{self.log.read_text()[-4000:]}")
        with contextlib.suppress(OSError):
            _direct.open(f"{self.url}/health", timeout=10).close()
            self._up = True
        return self._up

    def log_since_start(self):
        """Before that, vLLM logs errors about optional modules."""
        return self.log.read_text().partition("Application startup complete")[2]

    def wait_until_up(self):
        until(lambda: self._up or self._healthy(), 900)

    def _open(self, path, body):
        self.wait_until_up()
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        return _direct.open(request, timeout=600)

    def call(self, path, body=None):
        with self._open(path, body) as response:
            return response.read().decode()

    def complete(self, prompt, params=None, **options):
        body = {"model": "model", "prompt": prompt, "temperature": 0, "max_tokens": 10, "return_token_ids": True}
        return json.loads(self.call("/v1/completions", body | {"kv_transfer_params": params} | options))

    def hang_up(self, prompt, params, max_tokens):
        """Start a long streamed completion, and close the connection while it has blocks."""
        body = {"model": "model", "prompt": prompt, "stream": True, "max_tokens": max_tokens, "ignore_eos": True}
        with self._open("/v1/completions", body | {"kv_transfer_params": params}):
            until(lambda: self.metric("kv_cache_usage_perc") > 0)

    @contextlib.contextmanager
    def occupied(self):
        """Fill the queue with long completions, so that a server with one sequence starts no other."""
        body = {"model": "model", "prompt": [[5]] * 200, "stream": True, "max_tokens": 1000, "ignore_eos": True}
        with self._open("/v1/completions", body):
            until(lambda: self.metric(r"num_requests_waiting\{") > 100)
            yield

    def offer(self, prompt):
        return self.complete(prompt, TO_PREFILL, max_tokens=1)["kv_transfer_params"]

    def text(self, prompt, params=None):
        return self.complete(prompt, params)["choices"][0]["text"]

    def metric(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}\S* (\S+)$", self.call("/metrics"), re.MULTILINE)))

    @contextlib.contextmanager
    def counting(self):
        """vLLM's own count of the prompt tokens in the block, by where their cache came from."""
        sources = {"computed": "local_compute", "cached": "local_cache_hit", "fetched": "external_kv_transfer"}

        def read():
            return {key: self.metric(rf'prompt_tokens_by_source_total\S*source="{v}"') for key, v in sources.items()}

        before, counts = read(), {}
        yield counts
        counts.update({key: value - before[key] for key, value in read().items()})

    def wait_until_empty(self, seconds=60):
        until(lambda: self.metric("kv_cache_usage_perc") == 0, seconds)
