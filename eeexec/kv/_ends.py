"""`Sender` and `Receiver`: they check their arguments, and post events to a driver."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from eeexec.errors import ExecError
from eeexec.groups import listen
from eeexec.kv._cache import Cache
from eeexec.kv._driver import CLOSE_SECONDS, ExchangeDriver
from eeexec.kv._handle import Handle, Stats
from eeexec.transports import TRANSPORTS
from eeplan import PlanError, _wire, kv
from eeplan._values import brief, instance, one_of, seconds, whole
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._receiver import ReceiverState
from eeplan.kv.exchange._requests import assign, unread_senders
from eeplan.kv.exchange._sender import SenderState
from eeplan.kv.exchange._settings import Settings, plan_end
from eeplan.kv.exchange._terms import Profile

STAGING_BYTES = 128 * 2**20

Addresses = Sequence[tuple[str, int]] | Mapping[int, tuple[str, int]]


class _ExchangeEnd:
    _driver: ExchangeDriver

    @property
    def stats(self) -> Stats:
        return self._driver.stats()

    def unregister(self) -> None:
        """Before the cache's memory is released: fail what is in progress, and free staging and connections."""
        self._driver.unregister(self._timeout(None) + CLOSE_SECONDS)

    def register(self) -> None:
        """Undo `unregister`, wherever the cache's tensors now lie. Peers shake hands again by themselves."""
        self._driver.register()

    def close(self) -> None:
        """Unregister for good, and end the threads."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _timeout(self, timeout: float | None) -> float:
        return self._driver.machine.settings.timeout if timeout is None else seconds("timeout", timeout)


class Sender(_ExchangeEnd):
    """Serves one prefill rank's `cache` on `host:port`. Port 0 picks a free one: read `address`.

    `transport` is "torch", "mooncake" or "nixl". `timeout` is each request's default deadline, and how long a
    peer may stay silent in the middle of a copy. A peer with no request is evicted after `idle_timeout`.
    `staging_bytes` is the memory used for packing. Receivers must give the same `model_id`, which tells apart
    checkpoints of one shape, and the same `secret`.
    """

    def __init__(
        self,
        cache: Cache,
        *,
        transport: str = "torch",
        host: str = "127.0.0.1",
        port: int = 0,
        timeout: float = 60.0,
        staging_bytes: int = STAGING_BYTES,
        model_id: str = "",
        secret: str | bytes | None = None,
        idle_timeout: float = 600.0,
    ) -> None:
        settings, profile = _plan(
            cache, transport, timeout=timeout, idle_timeout=idle_timeout, staging_bytes=staging_bytes, model_id=model_id
        )
        host = _host("host", host)
        port = whole("port", port, 0, 65_535)
        key = _key(secret)
        try:
            listener = listen(host, port)
        except OSError as error:
            raise ExecError(f"cannot listen on {host}:{port} ({error}); use a free port of this host") from error
        self._address = kv.Endpoint(host, listener.getsockname()[1])
        self._driver = ExchangeDriver(SenderState(settings, profile, awake=False), cache, host, key, listener)

    @property
    def address(self) -> kv.Endpoint:
        """The host and port to give receivers. It lasts through sleeps."""
        return self._address

    def send(self, name: str, transfer: kv.Transfer, *, timeout: float | None = None) -> Handle:
        """Offer this rank's legs to the ranks that `receive` the same name and transfer."""
        assignment = assign(instance("transfer", transfer, kv.Transfer), self._driver.machine.profile.holding, "src")
        offer = partial(p.Offered, name=_name(name), timeout=self._timeout(timeout), assignment=assignment)
        return self._driver.post(offer)

    def hold(self, name: str, *, timeout: float | None = None, lease: float | None = None) -> Handle:
        """Let ranks of any layout `fetch` a request. It is done when they have all of `transfer.request`.

        With a `lease`, it also fails after that many seconds in which no reader has fetched or called `renew`.
        """
        lease = None if lease is None else seconds("lease", lease)
        offer = partial(p.Offered, name=_name(name), timeout=self._timeout(timeout), assignment=None, lease=lease)
        return self._driver.post(offer)


class Receiver(_ExchangeEnd):
    """Fills one decode rank's `cache`. The options that `Sender` has too mean the same here.

    On Mooncake and NIXL, `push=True` has senders write and `push=False` has this side read. Legs whose pieces
    average under `min_piece` bytes go through staging. Both default to what suits TCP.
    """

    def __init__(
        self,
        cache: Cache,
        *,
        transport: str = "torch",
        host: str = "127.0.0.1",
        timeout: float = 60.0,
        staging_bytes: int = STAGING_BYTES,
        model_id: str = "",
        push: bool | None = None,
        min_piece: int | None = None,
        secret: str | bytes | None = None,
        idle_timeout: float = 600.0,
    ) -> None:
        settings, profile = _plan(
            cache,
            transport,
            timeout=timeout,
            idle_timeout=idle_timeout,
            staging_bytes=staging_bytes,
            model_id=model_id,
            push=push,
            min_piece=min_piece,
        )
        machine = ReceiverState(settings, profile, awake=False)
        self._driver = ExchangeDriver(machine, cache, _host("host", host), _key(secret), None)

    def receive(self, name: str, transfer: kv.Transfer, senders: Addresses, *, timeout: float | None = None) -> Handle:
        """Get this rank's legs from ranks that `send` the same name and transfer.

        `senders[rank]` is a prefill rank's `Sender.address`.
        """
        return self._ask(name, transfer, senders, timeout, fetch=False)

    def fetch(
        self, name: str, transfer: kv.Transfer, senders: Addresses, *, timeout: float | None = None, keep: bool = False
    ) -> Handle:
        """Like `receive`, from ranks that `hold` the name. Every decode rank must call it, even with no legs.

        Prefill ranks that nobody reads are told so. To release them all, fetch an empty range of tokens.
        With `keep`, the hold stays whatever becomes of this fetch, and several such fetches may run at once.
        """
        return self._ask(name, transfer, senders, timeout, fetch=True, keep=instance("keep", keep, bool))

    def renew(self, name: str, senders: Addresses) -> None:
        """Start the lease of `name` anew on all `senders`. It returns at once, and expects no answer."""
        self._driver.tell(p.Renewed(_name(name), _all_addresses(senders)))

    def decline(self, name: str, senders: Addresses, reason: str) -> None:
        """Fail `name` on all `senders`, even on those of another model or transport. It expects no answer."""
        self._driver.tell(p.Declined(_name(name), _all_addresses(senders), instance("reason", reason, str)))

    def _ask(
        self, name: str, transfer: kv.Transfer, senders: Any, timeout: float | None, *, fetch: bool, keep: bool = False
    ) -> Handle:
        holding = self._driver.machine.profile.holding
        assignment = assign(instance("transfer", transfer, kv.Transfer), holding, "dst")
        if fetch:
            _wire.check_fits_a_frame(transfer)
        ask = partial(p.Asked, name=_name(name), timeout=self._timeout(timeout), assignment=assignment, fetch=fetch)
        # Telling a sender that nobody reads it is a use apart, so that the caller never waits for it.
        unread = unread_senders(transfer, holding.rank) if fetch and not keep else []
        notices = [partial(ask, senders=_addresses(senders, [rank]), notice=True) for rank in unread]
        return self._driver.post(partial(ask, senders=_addresses(senders, assignment.legs), keep=keep), *notices)


def _plan(
    cache: Cache,
    transport: str,
    *,
    timeout: float,
    idle_timeout: float,
    staging_bytes: int,
    model_id: str,
    push: bool | None = None,
    min_piece: int | None = None,
) -> tuple[Settings, Profile]:
    kind = TRANSPORTS[one_of("transport", transport, TRANSPORTS)]
    min_piece = kind.min_piece if min_piece is None else whole("min_piece", min_piece)
    return plan_end(
        instance("cache", cache, Cache)._holding,
        on_cpu=cache.device.type == "cpu",
        transport=transport,
        model_id=model_id,
        timeout=timeout,
        idle_timeout=idle_timeout,
        staging_bytes=staging_bytes,
        min_piece=None if kind.min_piece is None else min_piece,
        push=kind.push if push is None else push,
    )


def _name(name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= p.MAX_NAME:
        raise PlanError(
            f"name={brief(name)} cannot name a request",
            f"use a str of 1 to {p.MAX_NAME} characters",
            field="name",
        )
    return name


def _host(name: str, host: Any) -> str:
    if not isinstance(host, str) or host.strip() in ("", "0.0.0.0", "::") or not host.isprintable():
        raise PlanError(f"{name}={brief(host)} is not one host", "give an address that peers can reach", field=name)
    return host


def _key(secret: Any) -> bytes:
    if secret is None:
        return b""
    if not isinstance(secret, str | bytes) or not secret:
        raise PlanError(
            "secret is empty or not text",
            "pass a str or bytes that is hard to guess, or None for no secret",
            field="secret",
        )
    return b"secret " + (secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret)


def _all_addresses(senders: Any) -> tuple[tuple[int, kv.Endpoint], ...]:
    if not isinstance(senders, Sequence | Mapping):
        raise PlanError(f"senders={brief(senders)} has no addresses", "pass a list or a dict of them", field="senders")
    ranks = senders if isinstance(senders, Mapping) else range(len(senders))
    return _addresses(senders, [whole("senders' rank", rank) for rank in ranks])


def _addresses(senders: Any, ranks: Iterable[int]) -> tuple[tuple[int, kv.Endpoint], ...]:
    found = []
    for rank in ranks:
        try:
            host, port = senders[rank]
        except (LookupError, TypeError, ValueError):
            raise PlanError(
                f"senders={brief(senders)} has no (host, port) for prefill rank {rank}",
                "give each rank's Sender.address, in a list or a dict",
                field="senders",
            ) from None
        name = f"senders[{rank}]'s"
        found.append((rank, kv.Endpoint(_host(f"{name} host", host), whole(f"{name} port", port, 1, 65_535))))
    return tuple(found)
