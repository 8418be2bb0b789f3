"""SGLang's bootstrap server, which prefill's front end runs: ranks enter their addresses, and decode looks them up."""

import http.client
import json
import time
from typing import Any, NamedTuple

from sglang.srt import runtime_context as settings
from sglang.srt.utils.network import NetworkAddress

from eeexec.errors import ExecError
from eeplan.kv import Endpoint
from eeplan.kv.rooms._pair import ServerInstance

BACKEND = "eeplan"  # A decode server on another back end refuses a prefill that has entered this name.
_CALL_SECONDS = 5.0
_START_SECONDS = 120.0
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class PrefillServer(NamedTuple):
    dp_size: int  # SGLang's scheduler reads this field and the next.
    follow_bootstrap_room: bool
    description: str
    ranks: tuple[tuple[Endpoint, ...], ...]  # by data-parallel rank
    api_address: str


def call(address: str, method: str, path: str, body: Any = None, timeout: float = _CALL_SECONDS) -> bytes:
    try:
        connection = http.client.HTTPConnection(address, timeout=timeout)
        try:
            text = None if body is None else json.dumps(body)
            connection.request(method, path, text, {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
        finally:
            connection.close()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ExecError(f"prefill at {address} does not answer ({error})") from error
    if response.status != http.HTTPStatus.OK:
        raise ExecError(f"prefill at {address} answers {response.status}: {answer[:500].decode(errors='replace')}")
    return answer


class Registration:
    """A prefill rank's dealings with its own server's registry."""

    def __init__(self) -> None:
        parallel = settings.get_parallel()
        host = settings.get_serving().host
        port = settings.get_disagg().disaggregation_bootstrap_port
        if parallel.dist_init_addr:
            host = NetworkAddress.parse(parallel.dist_init_addr).resolved().host
        if parallel.nnodes > 1:  # A launcher may have picked a free port on each node.
            port = parallel.world_group.broadcast_object(port, src=0)
        self._address = NetworkAddress(_LOOPBACK_OF.get(host, host), port).to_host_port_str()
        self.dp_rank: int = parallel.attn_dp_rank if parallel.dp_size == 1 else parallel.dp_rank

    def enter(self, instance: ServerInstance, endpoint: Endpoint) -> None:
        """The registry starts with the front end, which may be later than this rank."""
        parallel = settings.get_parallel()
        entry = {
            "attn_tp_size": parallel.attn_tp_size,
            "attn_tp_rank": parallel.attn_tp_rank,
            "attn_cp_size": 1,
            "attn_cp_rank": 0,
            "attn_dp_size": parallel.attn_dp_size,
            "attn_dp_rank": parallel.attn_dp_rank,
            "pp_size": parallel.pp_size,
            "pp_rank": parallel.pp_rank,
            "system_dp_size": parallel.dp_size,
            "system_dp_rank": parallel.dp_rank or 0,
            "rank_ip": endpoint.host,
            "rank_port": endpoint.port,
            "page_size": instance.layout.block_size,
            "kv_cache_dtype": None,
            "kv_layout": instance.description,
            "transfer_backend": BACKEND,
            "load_balance_method": parallel.load_balance_method,
            "prefill_http_port": settings.get_serving().port,
        }
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                call(self._address, "PUT", "/route", entry)
                return
            except ExecError as error:
                if time.monotonic() > deadline:
                    raise ExecError(f"{error}; is --disaggregation-bootstrap-port free?") from error
            time.sleep(0.5)

    def claim(self, room: int) -> None:
        """Say which data-parallel rank has the request, where decode cannot work that out."""
        call(self._address, "POST", "/register_dp_rank", {"bootstrap_room": room, "dp_rank": self.dp_rank})


def look_up(address: str) -> PrefillServer:
    def route(dp_rank: int, cp_rank: int, tp_rank: int, pp_rank: int) -> Any:
        query = f"prefill_dp_rank={dp_rank}&prefill_cp_rank={cp_rank}&target_tp_rank={tp_rank}&target_pp_rank={pp_rank}"
        return json.loads(call(address, "GET", f"/route?{query}"))

    def ranks_of(dp_rank: int) -> tuple[Endpoint, ...]:
        stages = range(server["pp_size"])
        entries = [route(dp_rank, 0, rank, stage) for stage in stages for rank in range(server["attn_tp_size"])]
        return tuple(Endpoint(str(entry["rank_ip"]), int(entry["rank_port"])) for entry in entries)

    try:
        server = route(-1, -1, -1, -1)  # No rank: the answer describes the server.
        if (backend := server.get("transfer_backend")) != BACKEND:
            raise ExecError(f"prefill at {address} uses SGLang's own {backend} back end; start it with EEPLAN=kv too")
        host = NetworkAddress.parse(address).host
        return PrefillServer(
            dp_size=server["dp_size"],
            follow_bootstrap_room=server["follow_bootstrap_room"],
            description=server["kv_layout"],
            ranks=tuple(ranks_of(dp_rank) for dp_rank in range(server["dp_size"])),
            api_address=NetworkAddress(host, server["prefill_http_port"]).to_host_port_str(),
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ExecError(f"{address} is not SGLang's bootstrap server ({error!r}); check bootstrap_port") from error
