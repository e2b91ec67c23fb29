"""Several real servers on one database, inside the test's process."""

import itertools
from contextlib import AsyncExitStack

import httpx

from tests.support.installation import Installation
from tests.support.programs import until


class Cluster(AsyncExitStack):
    def __init__(self, folder, settings):
        super().__init__()
        self._folders = (folder / f"server{number}" for number in itertools.count())
        self.settings = settings
        self.members = []

    async def unstarted(self, **settings):
        member = Installation(next(self._folders), **self.settings | settings)
        self.members.append(await self.enter_async_context(member))
        return member

    async def add(self, *agents, **settings):
        """Clients and agents reach it by its gRPC port."""
        member = await (await self.unstarted(**settings)).start(*agents)
        member.url = member.grpc_url
        return member

    async def leader(self):
        return await until(
            lambda: next((m for m in self.members if m.server and m.server.is_leading), None)
        )


async def is_ready(member):
    async with httpx.AsyncClient(trust_env=False) as http:
        return (await http.get(f"{member.http_url}/healthz")).is_success
