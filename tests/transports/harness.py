"""What the conformance tests share: real processes, caches whose every byte is known, and faults on cue."""

import functools
import importlib
import json
import threading
import time
import zlib
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from eeexec import PeerError
from eeexec.kv import Cache, Receiver, Sender
from eeexec.kv._generation import Generation
from eeexec.transports import TRANSPORTS
from eeplan import CacheGroup, Layout, Model, Part, kv
from property_tests import kv_oracle
from tests.transports import isolated

BLOCKS, BLANK = 24, 0xEE
LONG = 100.0  # seconds, for deadlines that are not under test
ONE_SIDED = "mooncake", "nixl"
DIRECT, STAGED = {"min_piece": 0}, {"min_piece": 2**40}
KEY_VALUE = Part("key", 8), Part("value", 8)
GQA = Model(2, [CacheGroup("kv", range(2), 2, KEY_VALUE)])


def on_processes(size, *, transports=tuple(TRANSPORTS), cases=((),), may_die=()):
    """Turn `body(Peer, *case)` into a test that runs it on `size` processes, for each transport and case."""

    def decorate(body):
        @pytest.mark.parametrize("case", cases, ids=lambda case: "-".join(map(str, case)))
        @pytest.mark.parametrize("transport", transports)
        def test(transport, case):
            if reason := isolated.obstacle(transport):
                pytest.skip(reason)
            call = transport, body.__module__, body.__name__, case
            finished = isolated.run(transport, _play, size, *call, timeout=2 * LONG, may_die=may_die)
            assert finished == [None if rank in may_die else True for rank in range(size)]

        test.body, test.__doc__ = body, body.__doc__
        return test

    return decorate


def _play(me, transport, module, name, case):
    getattr(importlib.import_module(module), name).body(Peer(me, transport), *case)
    return True


class Peer:
    """One process of a test. The first ones are prefill ranks, and the rest decode ranks."""

    def __init__(self, me, transport):
        self.process, self.transport = me.rank, transport
        self._store = functools.cache(lambda thread: me.store(LONG))  # A client that waits blocks its other users.

    def tell(self, cue, value=None):
        self._store(threading.get_ident()).set(cue, json.dumps(value))

    def hear(self, cue):
        return json.loads(self._store(threading.get_ident()).get(cue))

    def meet(self, cue):
        """Wait for all the ranks of the routes."""
        self.tell(f"{cue}/{self.process}")
        for process in range(self.routes.prefill.ranks + self.routes.decode.ranks):
            self.hear(f"{cue}/{process}")

    def take_place(self, routes, *, blocks=BLOCKS, device="cpu"):
        self.routes, self.sending = routes, self.process < routes.prefill.ranks
        self.rank = self.process if self.sending else self.process - routes.prefill.ranks
        layout = routes.prefill if self.sending else routes.decode
        self.cache = Cache.zeros(routes.model, layout, self.rank, blocks, device=device)
        self.wipe()

    def open(self, **options):
        """A new `Sender` or `Receiver`, which is also `self.end`."""
        options = {"transport": self.transport, "timeout": LONG} | options
        if self.sending:
            self.end = Sender(self.cache, **{k: v for k, v in options.items() if k not in ("push", "min_piece")})
        else:
            self.end = Receiver(self.cache, **options)
        return self.end

    def join(self, routes, **options):
        """Take a place, open, and learn where the senders listen."""
        self.take_place(routes)
        self.open(**options)
        self.introduce("first")
        return self.end

    def introduce(self, cue):
        if self.sending:
            self.tell(f"{cue}/address/{self.rank}", self.end.address)
        self.senders = [self.hear(f"{cue}/address/{rank}") for rank in range(self.routes.prefill.ranks)]

    def post(self, name, transfer, *, held=False, **options):
        if self.sending:
            return self.end.hold(name, **options) if held else self.end.send(name, transfer, **options)
        return (self.end.fetch if held else self.end.receive)(name, transfer, self.senders, **options)

    def move(self, name, request, **options):
        """One whole transfer, from a blank cache to a checked one."""
        self.prepare(request)
        self.post(name, request.bind(), **options).wait()
        self.verify(request)

    def bytes(self):
        """(group, layer, part) -> [slot, head, byte]"""
        return {
            (*key, part): tensor.view(torch.uint8).flatten(0, 1)
            for key, tensors in self.cache.tensors.items()
            for part, tensor in enumerate(tensors)
        }

    def wipe(self):
        for tensor in self.bytes().values():
            tensor.fill_(BLANK)

    def _expected(self, requests):
        """The cache, worked out cell by cell and without any plan, when it holds `requests` and nothing else."""
        wanted = {key: np.full(tensor.shape, BLANK, np.uint8) for key, tensor in self.bytes().items()}
        shards, cells = self.cache.layout.shards(self.routes.model), defaultdict(list)
        for request in requests:
            if self.sending:
                places = kv_oracle.held(
                    self.routes.model, self.cache.layout, self.rank, request.src_blocks, request.tokens
                )
            else:
                places = kv_oracle.wanted(request, self.rank)
            for (group, layer, head, slot), token in places.items():
                cells[group, layer].append(
                    (slot, head, zlib.crc32(f"{request.salt} {group, layer, head, token}".encode()))
                )
        for (group, layer, part), array in wanted.items():
            slots, heads, seeds = np.array(cells[group, layer], np.int64).reshape(-1, 3).T
            noise = seeds[:, None] * (2 * np.arange(array.shape[2]) + 1001 * (2 * part + 1)) >> 16
            array[slots, heads - shards[group][self.rank].heads.start] = noise % 256
        return wanted

    def prepare(self, *requests):
        """A sender's cache holds the requests, and a receiver's is blank."""
        actual = self.bytes()
        for key, array in self._expected(requests if self.sending else ()).items():
            actual[key].copy_(torch.from_numpy(array))

    def verify(self, *requests):
        """The cache holds the requests, and every other byte is blank."""
        actual = self.bytes()
        for key, array in self._expected(requests).items():
            assert np.array_equal(actual[key].to("cpu", copy=True).numpy(), array), f"wrong bytes in {key}"

    def changed_blocks(self):
        """The blocks of a one-group cache that are not blank."""
        rows = torch.stack([(t != BLANK).reshape(BLOCKS, -1).any(1) for t in self.bytes().values()])
        return set(rows.any(0).nonzero().flatten().tolist())

    def before_copies(self, hook):
        """Call `hook()` before each copy that this process starts. Do it before the first handshake."""
        kind = TRANSPORTS[self.transport]
        link = kind.link

        def hooked(*args):
            real = link(*args)
            move = real.move
            real.move = lambda descriptors: (hook(), move(descriptors))
            return real

        kind.link = hooked


def before_stages(hook):
    """Call `hook(step)` before this process packs or unpacks."""
    stage = Generation.stage
    Generation.stage = lambda generation, effect: (hook(effect.step), stage(generation, effect))


def routes_of(prefill=1, decode=1, model=GQA):
    return kv.plan_routes(model, Layout(tp=prefill, block_size=4), Layout(tp=decode, block_size=4))


def request_on(routes, tokens=range(18), *, salt=0, part=slice(None)):
    """Scattered blocks. Requests with different `part`s of the tables share none."""
    shuffle = np.random.default_rng(0).permutation
    src, dst = ({g.name: shuffle(BLOCKS)[part].tolist() for g in routes.model.groups} for _ in range(2))
    bind = functools.partial(
        routes.bind, tokens=tokens, src_blocks=src, dst_blocks=dst, request=tokens, request_key=salt
    )
    return SimpleNamespace(
        routes=routes, tokens=tokens, request=tokens, src_blocks=src, dst_blocks=dst, salt=salt, bind=bind
    )


def fails(handle, match, rank=None):
    """`handle` ends with an error that says `match`, and that blames `rank` if one is given."""
    with pytest.raises(RuntimeError, match=match) as caught:
        handle.wait()
    assert handle.done() and handle.error is caught.value
    if rank is not None:
        assert isinstance(handle.error, PeerError) and handle.error.rank == rank, handle
        assert f"rank {rank}" in str(handle.error) or f"ranks [{rank}" in str(handle.error), handle


def eventually(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
