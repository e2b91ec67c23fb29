"""The same operations through each way in: the SDK, a stock gRPC channel and HTTP/JSON."""

import json
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from typing import Any

import grpc

from hailwire import connect
from hailwire.v1.memory_pb2 import SaveMemoryRequest, SearchMemoriesRequest
from hailwire.v1.memory_pb2_grpc import MemoryServiceStub
from hailwire.v1.tool_pb2 import CallToolRequest
from hailwire.v1.tool_pb2_grpc import ToolServiceStub
from tools.bench.load import Operation
from tools.bench.product import ECHO_TOOL, post_json
from tools.bench.roles import Job


@dataclass(frozen=True)
class Client:
    echo: Operation
    save: Operation
    """Returns the content of the saved memory."""
    search: Operation
    """Returns the content of the best match."""


@asynccontextmanager
async def sdk(job: Job) -> AsyncIterator[Client]:
    def echo(text: str) -> Awaitable[object]:
        return mesh.call(ECHO_TOOL, text=text)

    async with connect(job.url, key=job.key) as mesh:
        yield replace(_through_stubs(mesh.channel), echo=echo)


@asynccontextmanager
async def stock_grpc(job: Job) -> AsyncIterator[Client]:
    async with grpc.aio.insecure_channel(job.address) as channel:
        yield _through_stubs(channel, (("authorization", f"Bearer {job.key}"),))


@asynccontextmanager
async def http_json(job: Job) -> AsyncIterator[Client]:
    """One kept-alive connection. It blocks the loop, so it suits one call in flight only."""

    def post(method: str, **request: object) -> Any:
        return post_json(connection, job.key, method, request)

    async def echo(text: str) -> object:
        reply = post("ToolService/CallTool", tool=ECHO_TOOL, arguments={"text": text})
        return json.loads(reply["resultJson"])

    async def save(content: str) -> object:
        return post("MemoryService/SaveMemory", content=content)["memory"]["content"]

    async def search(query: str) -> object:
        return post("MemoryService/SearchMemories", query=query)["results"][0]["memory"]["content"]

    with closing(HTTPConnection(job.http_address, timeout=60)) as connection:
        yield Client(echo, save, search)


def _through_stubs(
    channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...] | None = None
) -> Client:
    tools, memories = ToolServiceStub(channel), MemoryServiceStub(channel)

    async def echo(text: str) -> object:
        request = CallToolRequest(tool=ECHO_TOOL, arguments_json=json.dumps({"text": text}))
        return json.loads((await tools.CallTool(request, metadata=metadata)).result_json)

    async def save(content: str) -> object:
        saved = await memories.SaveMemory(SaveMemoryRequest(content=content), metadata=metadata)
        return saved.memory.content

    async def search(query: str) -> object:
        found = await memories.SearchMemories(SearchMemoriesRequest(query=query), metadata=metadata)
        return found.results[0].memory.content

    return Client(echo, save, search)


CLIENTS = {"SDK": sdk, "gRPC": stock_grpc, "HTTP/JSON": http_json}
