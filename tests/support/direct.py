from contextlib import asynccontextmanager
from uuid import uuid4

from tests.support.programs import until


class DirectWitness:
    """Server middleware that tells which calls to agents came through the server."""

    def __init__(self):
        self.routed = []
        self.passes = 0

    async def count(self, request, call, proceed):
        self.passes += call.method.name == "IssuePass"
        if call.method.name == "CallTool" and "." in request.tool:
            self.routed.append(request.arguments_json)
        return await proceed(request, call)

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
