from contextlib import asynccontextmanager
from uuid import uuid4

from hailwire.services.metrics.meter import CallMeter
from tests.support.programs import until


class DirectWitness:
    """Tells which calls to agents came through a server that is started after it is made."""

    def __init__(self, monkeypatch):
        self.routed = []
        self.passes = 0
        count = CallMeter.count

        def note_and_count(meter, request, call, proceed):
            self._note(request, call)
            return count(meter, request, call, proceed)

        # Not as middleware, which turns direct calls off.
        monkeypatch.setattr(CallMeter, "count", note_and_count)

    def _note(self, request, call):
        self.passes += call.method.name == "IssuePass"
        if call.method.name == "CallTool" and "." in request.tool:
            self.routed.append(request.arguments_json)

    async def go_direct(self, mesh, echo_tool):
        async def is_direct():
            text = await mesh.call(echo_tool, text=uuid4().hex)
            return not any(text in arguments for arguments in self.routed)

        await until(is_direct)

    @asynccontextmanager
    async def expecting_none(self):
        before = len(self.routed)
        yield
        assert len(self.routed) == before
