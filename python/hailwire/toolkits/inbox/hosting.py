"""Posts each inbox entry to the owner's webhook. It is retried as any event's handler is."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hailwire.rpc.errors import Unavailable
from hailwire.sdk.agent import Agent
from hailwire.sdk.events import Event
from hailwire.sdk.mesh import Mesh
from hailwire.settings import Settings, is_local_url

POST_SECONDS = 15


@asynccontextmanager
async def hosted(settings: Settings, mesh: Mesh) -> AsyncIterator[None]:
    if not (url := settings.inbox_webhook):
        yield
        return
    import httpx

    agent = Agent("inbox", "Posts the inbox to a webhook.")
    agent.card.is_built_in = True

    @agent.on("inbox.added")
    async def post(event: Event) -> None:
        if event.sender != "server":
            return
        try:
            reply = await client.post(
                url, json={"id": event.id, "space": event.space, **event.data}
            )
        except httpx.HTTPError as error:  # Its text may hold the URL, which is often a secret.
            raise Unavailable(f"cannot reach inbox_webhook: {type(error).__name__}") from None
        if not reply.is_success:
            raise Unavailable(f"inbox_webhook answered {reply.status_code}")

    client = httpx.AsyncClient(timeout=POST_SECONDS, trust_env=not is_local_url(url))
    async with client, agent.serve(mesh, drain_seconds=0):
        yield
