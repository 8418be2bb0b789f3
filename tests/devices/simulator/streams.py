"""Devices, streams, events and graphs."""

import functools
import itertools
import queue
import threading
from collections import defaultdict
from contextlib import contextmanager

import torch

POOL = 32  # torch, CUDAStream.h; torch_npu, NPUStream.cpp: for each device and priority, dealt out round-robin

calls = set()  # (name, positional arguments, keywords), to be checked against torch_npu's wheels
_streams = {}
_dealt = defaultdict(itertools.count)


class _Thread(threading.local):
    """CUDA: the current device is the host thread's, and 0 until it sets one. torch, CUDAStream.h: so is the stream."""

    def __init__(self):
        self.device = 0
        self.streams = {}


_thread = _Thread()


class Hardware(threading.Thread):
    """A thread that sees tensors as the CPU's, which they are."""


def logged(name, function):
    def call(*args, **kwargs):
        calls.add((name, len(args), tuple(kwargs)))
        return function(*args, **kwargs)

    return call


class Event:
    def __init__(self):
        self.reached = threading.Event()
        self.stream = None

    def record(self, stream=None):
        self.stream = stream or current_stream()
        self.stream.refuse_in_capture("an event for the host")
        self.stream.launch(self.reached.set)

    def query(self):
        self.stream.check()
        return self.reached.is_set()

    def synchronize(self):
        self.reached.wait()
        self.stream.check()


class Stream:
    """CUDA: a launch returns at once, and a stream runs its kernels in order. A fault shows at a later call."""

    def __init__(self, index, priority):
        self.index, self.priority = index, priority
        self.graph = None
        self._fault = None
        self._kernels = queue.SimpleQueue()
        self._runner = Hardware(target=self._run, daemon=True)
        self._started = threading.Lock()

    def _run(self):
        with torch.inference_mode():
            while True:
                try:
                    self._kernels.get()()
                except Exception as error:
                    self._fault = self._fault or f"{type(error).__name__}: {error}"

    def launch(self, kernel):
        if self.graph is not None:  # CUDA: a capturing stream records its work, and does not run it.
            self.graph.kernels.append(kernel)
            return
        if self._started.acquire(blocking=False):
            self._runner.start()
        self._kernels.put(kernel)

    @property
    def has_run(self):
        return self._started.locked()

    def hold(self):
        """For tests: a long kernel, which runs until the result is set."""
        release = threading.Event()
        self.launch(release.wait)
        return release

    def check(self):
        fault, self._fault = self._fault, None
        if fault:
            raise RuntimeError(f"a kernel failed: {fault}")

    def refuse_in_capture(self, what):
        if self.graph is not None:  # CUDA: a capturing stream cannot be queried or synchronised.
            raise RuntimeError(f"{what} is not permitted while the stream is capturing")

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.launch(event.reached.wait)

    def synchronize(self):
        self.record_event().synchronize()


def _index(device):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return _thread.device if index is None else index


def _stream(index, priority, number):
    return _streams.setdefault((index, priority, number), Stream(index, priority))


def from_pool(device=None, priority=0):
    index = _index(device)
    return _stream(index, priority, next(_dealt[index, priority]) % POOL)


def current_device():
    return _thread.device


def set_device(device):
    _thread.device = _index(device)


def current_stream(device=None):
    index = _index(device)
    return _thread.streams.get(index) or _streams.get((index, 0, "default")) or _stream(index, 0, "default")


def synchronize(device=None):
    """CUDA: it waits for every stream of the device."""
    for stream in list(_streams.values()):
        if stream.index == _index(device):
            stream.synchronize()


@contextmanager
def on_device(device):
    before = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


@contextmanager
def on_stream(stream):
    """torch, `cuda.StreamContext`: the stream's device becomes current too."""
    before = current_stream(stream.index)
    _thread.streams[stream.index] = stream
    try:
        with on_device(stream.index):
            yield
    finally:
        _thread.streams[stream.index] = before


class Graph:
    """CUDA: a replay launches the very kernels that were captured, on the very addresses and communicators."""

    def __init__(self):
        self.kernels = []

    def replay(self):
        calls.add(("NPUGraph.replay", 0, ()))
        current_stream().launch(functools.partial(_run_all, self.kernels))


def _run_all(kernels):
    for kernel in kernels:
        kernel()


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()  # torch, `cuda.graph.__enter__`
    stream.graph = graph
    try:
        with on_stream(stream):
            yield
    finally:
        stream.graph = None
