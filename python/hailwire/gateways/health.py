"""gRPC health checks, which say what `/healthz` does."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from hailwire.rpc.schemas.descriptors import commented_files

POLL_SECONDS = 0.2


class Health(health_pb2_grpc.HealthServicer):
    def __init__(self, is_ready: Callable[[], bool]) -> None:
        self._is_ready = is_ready

    async def Check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:  # noqa: N802
        response = self._status_of(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return response

    async def Watch(  # noqa: N802
        self, request: HealthCheckRequest, context: Any
    ) -> AsyncIterator[HealthCheckResponse]:
        told = None
        while True:
            if (response := self._status_of(request.service)) != told:
                yield (told := response)
            await asyncio.sleep(POLL_SECONDS)

    def _status_of(self, name: str) -> HealthCheckResponse:
        if name and name not in _service_names():
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._is_ready() else "NOT_SERVING")


def _service_names() -> list[str]:
    return [f"{f.package}.{each.name}" for f in commented_files().values() for each in f.service]
