"""ProcessGroupNCCL and ProcessGroupHCCL. Bytes travel through the group's store, so a dead peer is just silent."""

import ctypes
import graphlib
import itertools
import os
import time
from collections import defaultdict
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from tests.devices.simulator import streams
from tests.devices.simulator.streams import calls
from tests.devices.simulator.tensors import place_of

# torch_npu takes twice HCCL_BUFFSIZE (200 MB) for a collective communicator, and twice P2P_HCCL_BUFFSIZE (20 MB) for a
# pair's: `getHcclCommConfig`. NCCL's depend on the topology, and are given the same here.
COLLECTIVE_BYTES, PAIR_BYTES = 400 * 2**20, 40 * 2**20
KILLED_BY_THE_WATCHDOG = 134

alive = {}  # communicators, by name
launches = []  # (communicator, sequence number), in the order in which this process launched them
kept_the_gil = []  # calls that waited for a peer while no other thread could run

_TorchGroup = dist.ProcessGroup
_names_used = set()
_NAP = 0.002


def used_bytes():
    return sum(communicator.bytes for communicator in list(alive.values()))


def have_one_order(launches_of_each_process):
    """NCCL's user guide, "Using multiple NCCL communicators concurrently": any other order may deadlock."""
    order = graphlib.TopologicalSorter()
    for of_one in launches_of_each_process:
        for earlier, later in itertools.pairwise(map(tuple, of_one)):
            order.add(later, earlier)
    try:
        order.prepare()
    except graphlib.CycleError:
        return False
    return True


def _bytes_of(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _write(tensor, data):
    if len(data) != tensor.nbytes:
        raise RuntimeError(f"{len(data)} bytes arrived for a tensor of {tensor.nbytes}")
    ctypes.memmove(tensor.data_ptr(), data, len(data))


def _like(tensor, data):
    return torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape)


class _Aborted(Exception):
    pass


class Communicator:
    def __init__(self, group, key, ranks, index):
        self.name, self.rank, self.ranks, self.index = f"{group.name}/{key}", group.rank(), ranks, index
        self.bytes = COLLECTIVE_BYTES if key == "all" else PAIR_BYTES
        self.aborted = False
        self.sequence = itertools.count()
        self._store = dist.PrefixStore(key, group.store)
        self._counts = defaultdict(itertools.count)
        self._store.set(f"hello/{self.rank}", f"{os.getpid()} {index}")
        deadline = time.monotonic() + group.timeout
        while not self._store.check([f"hello/{rank}" for rank in ranks]):  # torch, `initNCCLComm`: the host waits.
            if time.monotonic() > deadline:
                raise RuntimeError("the communicator's ranks did not all arrive")
            time.sleep(_NAP)
        self._pids, indices = zip(*(map(int, self._store.get(f"hello/{rank}").split()) for rank in ranks), strict=True)
        if len(set(indices)) < len(ranks):  # NCCL, `init.cc`
            raise RuntimeError(f"Duplicate GPU detected: the ranks are on devices {indices}")
        self.stream = streams.from_pool(index, group.priority)  # torch, `initNCCLComm`; torch_npu, `getHcclNPUStream`
        alive[self.name] = self

    @property
    def has_lost_a_peer(self):
        """As `ncclCommGetAsyncError` tells of a broken connection. The kernels go on waiting."""
        return not self.aborted and not all(os.path.exists(f"/proc/{pid}") for pid in self._pids)

    def abort(self):
        self.aborted = True
        alive.pop(self.name, None)

    def run(self, kernel, outputs):
        """torch, `WorkNCCL::handleException`: an aborted kernel ends, and later ones run on incomplete data."""
        if self.aborted:
            raise RuntimeError(f"communicator {self.name} is destroyed")
        try:
            kernel(self)
        except _Aborted:
            for tensor in outputs:
                _write(tensor, b"\x7f" * tensor.nbytes)

    def _key(self, verb, topic, source, target):
        return f"{topic}/{source}/{target}/{next(self._counts[verb, topic, source, target])}"

    def tell(self, rank, data, topic="data"):
        try:
            self._store.set(self._key("tell", topic, self.rank, rank), data)
        except RuntimeError:  # The store has gone with its process.
            self._hang()

    def hear(self, rank, topic="data"):
        key = self._key("hear", topic, rank, self.rank)
        try:
            while not self._store.check([key]):
                self._nap()
            data = self._store.get(key)
            self._store.delete_key(key)
        except RuntimeError:
            self._hang()
        return data

    def _nap(self):
        if self.aborted:
            raise _Aborted
        time.sleep(_NAP)

    def _hang(self):
        while True:
            self._nap()

    def everyones(self, tensor):
        """A collective's kernel ends only once all ranks' have started."""
        for rank in self.ranks:
            self.tell(rank, _bytes_of(tensor))
        return [_like(tensor, self.hear(rank)) for rank in self.ranks]

    def transfer(self, transfers):
        """A send ends only once its receive has started. Those of one batch go on together."""
        for verb, tensor, rank in transfers:
            if verb == "send":
                self.tell(rank, _bytes_of(tensor))
        for verb, tensor, rank in transfers:
            if verb == "recv":
                _write(tensor, self.hear(rank))
                self.tell(rank, b"", "receipt")
        for verb, _, rank in transfers:
            if verb == "send":
                self.hear(rank, "receipt")


class Work:
    def __init__(self, group, communicator, stream):
        self.group, self.communicator = group, communicator
        self.posted = time.monotonic()
        self.ended = None if stream.graph else stream.record_event()
        self.error = None

    def is_completed(self):
        """`isCompleted`, in both libraries: work that has failed counts too, and an abort is not reported."""
        if self.ended is None:
            raise RuntimeError("captured work cannot be queried")
        if self.error is None and not self.ended.query() and self.communicator.has_lost_a_peer:
            self.error = "the remote process exited"
        return self.error is not None or self.ended.query()

    def is_success(self):
        if isinstance(self.group, ProcessGroupNCCL):
            raise NotImplementedError("WorkNCCL::isSuccess() is deprecated")
        return self.is_completed() and self.error is None

    def wait(self, timeout=None):
        """`WorkNCCL::wait`, `WorkHCCL::synchronizeInternal`: the current stream waits, and the host may too."""
        if self.ended is not None:
            streams.current_stream(self.communicator.index).wait_event(self.ended)
        is_nccl = isinstance(self.group, ProcessGroupNCCL)
        if self.group.blocking_wait or (is_nccl and timeout):  # HCCL ignores the timeout otherwise.
            limit = timeout.total_seconds() if timeout else self.group.timeout
            while not self.is_completed():
                if time.monotonic() - self.posted > limit:  # `checkTimeout` counts from the posting.
                    self.error = "the work timed out"
                time.sleep(_NAP)
        if self.error and (is_nccl or self.group.blocking_wait):
            self.communicator.abort()
            raise RuntimeError(self.error)
        return True


class Library:
    """What the two libraries' groups have in common."""

    def __init__(self, store, rank, size, options, *, name, priority, blocking_wait):
        self.store, self._rank, self._size = store, rank, size
        self.name, self.priority, self.timeout = name, priority, options._timeout.total_seconds()
        self.blocking_wait = blocking_wait
        self.is_watched = not blocking_wait  # the constructors of both
        self.communicators = {}
        self.batch = None
        self.closed = False

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def _communicator(self, key, ranks, index):
        if self.closed:
            raise RuntimeError("the communicator was aborted")
        if (key, index) not in self.communicators:  # `getKeyFromDevice`: another device has another communicator.
            self.communicators[key, index] = Communicator(self, key, ranks, index)
        return self.communicators[key, index]

    def _launch(self, kernel, tensors, outputs, *, on_current_stream=False, peer=None):
        place = place_of(tensors[0])
        if place is None or not all(tensor.is_contiguous() for tensor in tensors):
            raise RuntimeError("tensors must be on the device, and contiguous")
        if peer is None:
            communicator = self._communicator("all", range(self._size), place.index)
        else:  # `pointToPoint`, in both: a lone send or receive has a communicator for its two ranks.
            pair = sorted((self._rank, peer))
            communicator = self._communicator(f"{pair[0]}:{pair[1]}", pair, place.index)
        if communicator.aborted:
            raise RuntimeError("the communicator was aborted")
        stream = current = streams.current_stream(place)
        if not (on_current_stream or current.graph):  # `syncStream`: its own stream first waits for the current one.
            stream = communicator.stream
            stream.wait_event(current.record_event())
        launches.append((communicator.name, next(communicator.sequence)))
        stream.launch(partial(communicator.run, kernel, outputs))
        work = Work(self, communicator, stream)
        if self.is_watched and not current.graph:  # `collective`: captured work is not handed to the watchdog.
            streams.Hardware(target=self._watch, args=(work,), daemon=True).start()
        return None if on_current_stream else work

    def _watch(self, work):
        """`Watchdog::runLoop`, in both: an error, or the group's timeout, ends the process.

        NCCL's first sleeps 60 s. With TORCH_NCCL_ASYNC_ERROR_HANDLING=2, the heartbeat monitor ends it instead.
        """
        while not work.is_completed() and time.monotonic() - work.posted < self.timeout:
            time.sleep(_NAP)
        if not (self.closed or (work.error is None and work.is_completed())):
            os._exit(KILLED_BY_THE_WATCHDOG)

    def _collective(self, kernel, tensors, outputs, options):
        return self._launch(kernel, tensors, outputs)

    def allreduce(self, tensors, options):
        (tensor,) = tensors
        op = options.reduceOp
        reduce = torch.sum if op == dist.ReduceOp.SUM else torch.amax if op == dist.ReduceOp.MAX else torch.amin

        def kernel(communicator):
            tensor.copy_(reduce(torch.stack(communicator.everyones(tensor)), 0))

        return self._collective(kernel, tensors, tensors, options)

    def broadcast(self, tensors, options):
        (tensor,), root = tensors, options.rootRank
        return self._collective(lambda it: tensor.copy_(it.everyones(tensor)[root]), tensors, tensors, options)

    def all_gather_single(self, output, tensor, options):
        def kernel(communicator):
            output.copy_(torch.cat(communicator.everyones(tensor)))

        return self._collective(kernel, [tensor, output], [output], options)

    _allgather_base = all_gather_single

    def alltoall_base(self, output, tensor, output_splits, input_splits, options):
        def kernel(communicator):
            output.copy_(torch.cat([theirs.chunk(self._size)[self._rank] for theirs in communicator.everyones(tensor)]))

        return self._collective(kernel, [tensor, output], [output], options)

    def _transfer(self, transfers, peer=None):
        tensors = [tensor for _, tensor, _ in transfers]
        outputs = [tensor for verb, tensor, _ in transfers if verb == "recv"]
        return self._launch(lambda communicator: communicator.transfer(transfers), tensors, outputs, peer=peer)

    def _point_to_point(self, verb, tensors, rank):
        if self.batch is not None:
            return self.batch.append((verb, tensors[0], rank))
        return self._transfer([(verb, tensors[0], rank)], peer=rank)

    def send(self, tensors, rank, tag):
        return self._point_to_point("send", tensors, rank)

    def recv(self, tensors, rank, tag):
        return self._point_to_point("recv", tensors, rank)

    def _abort_all(self):
        self.closed = True
        for communicator in list(self.communicators.values()):
            communicator.abort()

    def shutdown(self):
        """In both, it first waits for the kernels in flight."""
        for communicator in list(self.communicators.values()):
            communicator.stream.synchronize()
        self._abort_all()


class ProcessGroupNCCL(Library):
    class Options:
        _timeout = timedelta(minutes=10)
        is_high_priority_stream = False

    def __init__(self, store, rank, size, options):
        super().__init__(
            store,
            rank,
            size,
            options,
            name=options.group_name,
            priority=-1 if options.is_high_priority_stream else 0,
            blocking_wait=os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1",
        )

    def _collective(self, kernel, tensors, outputs, options):
        """`ProcessGroupNCCL::collective`: a synchronous one runs on the current stream, and gives no work."""
        return self._launch(kernel, tensors, outputs, on_current_stream=not options.asyncOp)

    def _start_coalescing(self, device):
        self.batch = []

    def _end_coalescing(self, device):
        """`initNCCLComm`: a batch uses the whole group's communicator."""
        batch, self.batch = self.batch, None
        return self._transfer(batch)

    def abort(self):
        self._abort_all()

    def suspend(self):
        for communicator in self.communicators.values():
            communicator.bytes = 0

    def resume(self):
        for (key, _), communicator in self.communicators.items():
            communicator.bytes = COLLECTIVE_BYTES if key == "all" else PAIR_BYTES


class ProcessGroupHCCL(Library):
    class Options:
        def __setattr__(self, name, value):
            calls.add((f"Options.{name}", 0, ()))
            super().__setattr__(name, value)

    def __init__(self, store, rank, size, options):
        calls.add(("ProcessGroupHCCL", 4, ()))
        name = f"group_name_{options.group_id}"
        if len(options.global_ranks_in_group) != size:  # the constructor
            raise RuntimeError("a group without global ranks replaces the default group")
        if name in _names_used or len(name) >= 128:  # `createHcclCommConfigWithOptions`
            raise RuntimeError(f"communicator name {name} is taken or too long")
        _names_used.add(name)
        self._index = streams.current_device()
        super().__init__(
            store,
            rank,
            size,
            options,
            name=name,
            priority=0,  # `getNPUStreamByCurrentType` does not read the options.
            blocking_wait=os.environ.get("TORCH_HCCL_BLOCKING_WAIT") == "1",
        )

    def set_watchdog_status(self, status):
        """`workEnqueue`, `Watchdog::runLoop`: a watchdog that is stopped (2) gets no work, and checks nothing."""
        calls.add(("set_watchdog_status", 1, ()))
        self.is_watched = status != 2 and not self.blocking_wait

    def get_hccl_comm_name(self, rank, init_comm=True):
        """torch_npu, `distributed/Init.cpp`: this binding keeps the GIL, even while it builds the communicator."""
        calls.add(("get_hccl_comm_name", 1, () if init_comm else ("init_comm",)))
        index = streams.current_device()
        if init_comm and ("all", index) not in self.communicators:
            kept_the_gil.append("get_hccl_comm_name")
            ctypes.PyDLL(None).usleep(100_000)
            self._communicator("all", range(self._size), index)
        return f"{self.name}/all" if ("all", index) in self.communicators and not self.closed else ""

    def batch_isend_irecv(self, verbs, tensors, ranks):
        """`batch_isend_irecv_inner`: one kernel, on the whole group's communicator."""
        calls.add(("batch_isend_irecv", 3, ()))
        verbs = [{"isend": "send", "irecv": "recv"}[verb] for verb in verbs]
        return self._transfer(list(zip(verbs, tensors, ranks, strict=True)))

    def abort(self):
        """`ProcessGroupHCCL::abort` takes a reason, so it does not override torch's, which does nothing."""

    def abort_hccl_comm(self, reason):
        """That its kernels then end is assumed: torch_npu's own timeouts make the same call, `destroyHcclComm`."""
        calls.add(("abort_hccl_comm", 1, ()))
        self._abort_all()

    def shutdown(self):
        if streams.current_device() != self._index:
            raise RuntimeError("the group belongs to another device")
        super().shutdown()


def mc2_all_reduce(tensor, name):
    """Like MC2's kernels, it knows its communicator only by name."""

    def kernel():
        if name not in alive:
            raise RuntimeError(f"communicator {name} is destroyed")
        alive[name].run(lambda it: tensor.copy_(torch.stack(it.everyones(tensor)).sum(0)), [tensor])

    streams.current_stream(tensor.device).launch(kernel)


class ProcessGroup:
    """torch's group takes only compiled back ends. This one hands each call to a simulated one, or to torch's own."""

    BackendType = _TorchGroup.BackendType

    def __init__(self, store, rank, size):
        self._target = _TorchGroup(store, rank, size)

    def _register_backend(self, device, kind, backend):
        if isinstance(backend, Library):
            self._target = backend
        else:
            self._target._register_backend(device, kind, backend)

    def _set_group_name(self, name):
        self.group_name = name

    def _get_backend(self, device):
        return self._target if isinstance(self._target, Library) else self._target._get_backend(device)

    def __getattr__(self, name):
        return getattr(self._target, name)
