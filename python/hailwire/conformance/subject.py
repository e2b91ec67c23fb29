"""What one check is given: a client, a space and names of its own, and help to clean up."""

import asyncio
import inspect
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from hailwire.conformance.wires import open_wire
from hailwire.rpc.call import Call, Handler, pull
from hailwire.rpc.errors import Error
from hailwire.rpc.method import Method, method_at
from hailwire.sdk.agent import Agent
from hailwire.sdk.connect import connect
from hailwire.settings import Settings

Kind = TypeVar("Kind", bound=Error)


class Breach(Exception):
    """The subject does not keep to the clause."""


class NotApplicable(Exception):
    """The check cannot be made, for this reason."""


@dataclass(frozen=True)
class Target:
    url: str
    key: str = field(repr=False)
    settings: Settings
    service: str = ""
    """The only one that it need have. Empty means a whole server."""
    agent_url: str = ""
    uses_exchange: bool = False


@dataclass(frozen=True)
class Client:
    dispatch: Handler
    space: str
    timeout_seconds: float | None = None

    async def ask(self, method: str | Method, /, **fields: Any) -> Any:
        request, call = self._prepare(method, fields)
        return await self.dispatch(request, call)

    def stream(self, method: str, /, **fields: Any) -> AsyncGenerator[Any]:
        return pull(self.dispatch, *self._prepare(method, fields))

    def _prepare(self, method: str | Method, fields: dict[str, Any]) -> tuple[Any, Call]:
        found = method_at(f"/hailwire.v1.{method}") if isinstance(method, str) else method
        deadline = self.timeout_seconds and time.monotonic() + self.timeout_seconds
        return found.request_type(**fields), Call(found, self.space, deadline)


class Subject(AsyncExitStack):
    client: Client

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.name = f"conformance-{secrets.token_hex(6)}"
        """Of its space, and of its agent."""

    async def open(self) -> None:
        self.client = await self.client_with(self.target.key)
        self.ask, self.stream = self.client.ask, self.client.stream
        self.finally_ask("RegistryService/DeleteAgent", name=self.name)
        self.finally_ask("SpaceService/EraseSpace", space=self.name)

    async def client_with(self, key: str) -> Client:
        target = self.target
        wire = open_wire(target.url, key, target.settings, target.uses_exchange)
        return Client(await self.enter_async_context(wire), self.name)

    async def new_key(self, grants: Sequence[str]) -> Any:
        """It can use only this space."""
        name = f"{self.name}-{secrets.token_hex(3)}"
        made = await self.ask("KeyService/CreateKey", name=name, grants=grants, spaces=[self.name])
        self.finally_ask("KeyService/RevokeKey", key=made.key.id)
        return made

    async def host(self, agent: Agent) -> AsyncExitStack:
        """Runs it until the check ends, or the result is closed."""
        url = self.target.agent_url or self.target.url
        if url.startswith("http"):
            raise NotApplicable("the kit's agent cannot join over HTTP; give --agent-url")
        key, hosting = (await self.new_key(["*"])).secret, AsyncExitStack()
        mesh = await self.enter_async_context(connect(url, key=key, settings=self.target.settings))
        await self.enter_async_context(hosting)
        await hosting.enter_async_context(agent.serve(mesh, drain_seconds=0))
        return hosting

    def finally_ask(self, method: str, /, **fields: Any) -> None:
        async def tidy() -> None:
            with suppress(Error):  # There may be nothing to remove, or no such service.
                await replace(self.client, timeout_seconds=10).ask(method, **fields)

        self.push_async_callback(tidy)


def expect(actual: Any, wanted: Any, what: str) -> None:
    if actual != wanted:
        raise Breach(f"{what} should be {wanted!r:.200}, and is {actual!r:.200}")


@contextmanager
def refused(kind: type[Kind], what: str) -> Iterator[list[Kind]]:
    """Once the block has ended, the list has the error."""
    caught: list[Kind] = []
    wanted = " with ".join(filter(None, [kind.CODE.name, kind.REASON]))
    try:
        yield caught
    except kind as error:
        caught.append(error)
    except Error as error:
        raise Breach(f"{what} should be {wanted}, and is {error.code().name}: {error}") from None
    else:
        raise Breach(f"{what} should be {wanted}, and succeeds")


async def eventually(condition: Callable[[], Any]) -> None:
    """Only the check's own time limit ends the wait."""
    while not (await value if inspect.isawaitable(value := condition()) else value):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
