"""Puts the back end into SGLang's prefill or decode module, in the place of whichever one the user has named."""

import functools
import inspect
from types import ModuleType
from typing import Any

from eeexec.frameworks._interface import InterfaceError, need, reading, unknown

# Earlier releases lack these, and drive a back end in other ways. They must be checked before our classes import.
_NEEDED = (
    "sglang.srt.disaggregation.base.conn:BaseKVManager.has_parallel_info",
    "sglang.srt.disaggregation.base.conn:BaseKVSender.failed_by_requested_abort",
    "sglang.srt.disaggregation.common.conn:KVTransferError",
    "sglang.srt.disaggregation.utils:ABORT_REASON_REQUEST",
    "sglang.srt.managers.req_types:MM_PAD_SHIFT_VALUE",
    "sglang.srt.utils.network:NetworkAddress",
)


def install_prefill(module: ModuleType) -> None:
    _check_release()
    from eeexec.frameworks.sglang._kv._prefill import PrefillManager, PrefillSender

    queue = need("sglang", f"{module.__name__}:PrefillBootstrapQueue")
    create = need("sglang", f"{module.__name__}:PrefillBootstrapQueue.create_sender", "req")

    @functools.wraps(create)
    def create_sender(self: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        result = create(self, req, *args, **kwargs)
        if isinstance(req.disagg_kv_sender, PrefillSender):
            req.disagg_kv_sender.start(req)
        return result

    _install(module, queue, {"MANAGER": PrefillManager, "SENDER": PrefillSender})
    queue.create_sender = create_sender


def install_decode(module: ModuleType) -> None:
    _check_release()
    from eeexec.frameworks.sglang._kv._decode import DecodeManager, DecodeReceiver

    queue = need("sglang", f"{module.__name__}:DecodePreallocQueue")
    create = need("sglang", f"{module.__name__}:DecodePreallocQueue._create_receiver_and_enqueue", "req")
    need("sglang", f"{module.__name__}:DecodeTransferQueue.resolve_deferred_releases")

    @functools.wraps(create)
    def create_receiver(self: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        entry = create(self, req, *args, **kwargs)
        if isinstance(entry.kv_receiver, DecodeReceiver):
            entry.kv_receiver.start(req)
        return entry

    _install(module, queue, {"MANAGER": DecodeManager, "RECEIVER": DecodeReceiver})
    queue._create_receiver_and_enqueue = create_receiver


def _check_release() -> None:
    try:
        for path in _NEEDED:
            need("sglang", path)
    except InterfaceError as error:
        raise InterfaceError(f"{error}. The KV back end needs SGLang 1.0.1 or later") from error


def _check_methods(ours: type) -> None:
    """Our class must have every abstract method of SGLang's, and take every argument that SGLang's declares."""
    base = next(parent for parent in ours.__mro__ if parent.__module__.startswith("sglang."))
    if missing := sorted(getattr(ours, "__abstractmethods__", ())):
        raise unknown("sglang", f"{base.__name__} also requires {', '.join(missing)}")
    for name, method in inspect.getmembers(base, inspect.isfunction):
        theirs = list(inspect.signature(method).parameters)
        if theirs != list(inspect.signature(getattr(ours, name)).parameters):
            raise unknown("sglang", f"{base.__name__}.{name} takes {', '.join(theirs[1:])}")


def _install(module: ModuleType, queue: Any, classes: dict[str, type]) -> None:
    """`classes` is by the name of SGLang's `KVClassType`. Its fake back end, which serves health checks, stays."""
    their_class = need("sglang", f"{module.__name__}:get_kv_class", "transfer_backend", "class_type")
    make_manager = need("sglang", f"{module.__name__}:{queue.__name__}._init_kv_manager")
    for ours in classes.values():
        _check_methods(ours)

    def get_kv_class(transfer_backend: Any, class_type: Any) -> Any:
        if transfer_backend.value == "fake" or class_type.name not in classes:
            return their_class(transfer_backend, class_type)
        return classes[class_type.name]

    @functools.wraps(make_manager)
    def start_manager(self: Any) -> Any:
        manager: Any = make_manager(self)
        if type(manager) in classes.values():
            with reading("sglang"):
                manager.start(self)
        return manager

    vars(module)["get_kv_class"] = get_kv_class
    queue._init_kv_manager = start_manager
