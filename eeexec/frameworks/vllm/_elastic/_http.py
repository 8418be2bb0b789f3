"""vLLM's route and gate for scaling. Its own route hides why a resize failed, and its gate counts nothing."""

import functools
from http import HTTPStatus
from types import ModuleType
from typing import Any

from eeexec.frameworks._interface import need, reading
from eeexec.frameworks.vllm._elastic._front_end import Admitted, front_end_of
from eeplan.elastic._scale import ScaleOutcome

_SCALE = "/scale_elastic_ep"
_NO_WORK = frozenset({_SCALE, "/is_scaling_elastic_ep", "/health", "/metrics"})  # Open on a rank that drains.
_DRAIN_SECONDS = 120  # vLLM's default.
_CODES = {
    ScaleOutcome.IMPOSSIBLE: HTTPStatus.BAD_REQUEST,
    ScaleOutcome.NOT_DRAINED: HTTPStatus.REQUEST_TIMEOUT,
    ScaleOutcome.BUSY: HTTPStatus.CONFLICT,
    ScaleOutcome.FAILED: HTTPStatus.INTERNAL_SERVER_ERROR,
}


@reading("vllm")
def replace_route(module: ModuleType) -> None:
    attach_router = module.attach_router
    vllms_route = module.scale_elastic_ep
    check_content_type = module.Depends(module.validate_json_request)
    http_error = module.HTTPException

    async def scale_elastic_ep(raw_request: Any) -> Any:
        front_end = front_end_of(module.engine_client(raw_request))
        if front_end is None:
            return await vllms_route(raw_request)
        try:
            body = dict(await raw_request.json())
        except (TypeError, ValueError) as error:
            raise http_error(HTTPStatus.BAD_REQUEST, "the body is not a JSON object") from error
        size = body.get("new_data_parallel_size")
        answer = await front_end.scale(size, body.get("drain_timeout", _DRAIN_SECONDS), body.get("prepare_timeout"))
        if code := _CODES.get(ScaleOutcome(answer.outcome)):
            raise http_error(code, answer.message)
        return {"message": f"Scaled to {size} data parallel engines"}

    scale_elastic_ep.__annotations__["raw_request"] = module.Request  # FastAPI passes by type.

    @functools.wraps(attach_router)
    def attach_ours_first(app: Any) -> None:
        app.add_api_route(
            _SCALE, scale_elastic_ep, methods=["POST"], dependencies=[check_content_type], include_in_schema=False
        )
        attach_router(app)

    module.attach_router = attach_ours_first  # type: ignore[attr-defined]


@reading("vllm")
def replace_gate(module: ModuleType) -> None:
    gate = module.ScalingMiddleware
    vllms_call = gate.__call__
    route_path = need("vllm", f"{module.__name__}:get_route_path")

    async def count_admitted(self: Any, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or route_path(scope) in _NO_WORK:
            await self.app(scope, receive, send)
        elif module.get_scaling_elastic_ep() or module.get_elastic_ep_rank_retired():
            await vllms_call(self, scope, receive, send)  # It answers 503.
        else:
            Admitted.count += 1
            try:
                await self.app(scope, receive, send)
            finally:
                Admitted.count -= 1

    gate.__call__ = count_admitted
