from collections.abc import AsyncIterator
from typing import Any

from hailwire.bus.session import Session
from hailwire.rpc.call import Call, Handler
from hailwire.v1.bus_pb2 import ExchangeRequest, ExchangeResponse


class BusService:
    def __init__(self, dispatch: Handler) -> None:
        self._dispatch = dispatch

    async def exchange(self, frames: AsyncIterator[ExchangeRequest], opening: Call) -> None:
        def serve(request: Any, call: Call) -> Any:
            call.secret = opening.secret
            if opening.space and not (call.space or call.acting_for):
                call.space = opening.space
            return self._dispatch(request, call)

        await opening.send(ExchangeResponse())
        await Session("grpc", opening.caller, ExchangeResponse, serve).run(frames, opening.send)
