"""What one HTTP client can cost the others."""

import asyncio
import gzip
import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hailwire import Agent, InvalidArgument, ResourceExhausted
from hailwire.gateways.bodies import SLICE_BYTES, check_json_cost
from hailwire.server import http_connections
from tests.support.calls import ask

pytestmark = pytest.mark.slow

CALL_TOOL = "/hailwire.v1.ToolService/CallTool"
JSON_PATHS = [CALL_TOOL, "/mcp", "/", "/agents/desk", "/agents/desk/message:send"]
HEALTH = "GET /healthz HTTP/1.1\r\nhost: localhost\r\n"


@pytest.fixture(params=["sqlite"])
def backend(request):
    return request.param


@pytest.fixture
async def hailwire(unstarted):
    agent = Agent("desk")

    @agent.tool
    async def count(items: list[int], note: str = "") -> int:
        return len(items) + len(note)

    @agent.task
    async def echo(task):
        return task.text

    return await unstarted.set(max_http_connections=8).start(agent)


@pytest.fixture
async def http(hailwire):
    headers = {"x-api-key": hailwire.key, "content-type": "application/json"}
    options = {"trust_env": False, "timeout": 60}
    async with httpx.AsyncClient(base_url=hailwire.http_url, headers=headers, **options) as http:
        yield http


async def sent(hailwire, text):
    reader, writer = await asyncio.open_connection(*hailwire.settings.http.split(":"))
    hailwire.callback(writer.close)
    writer.write(text.encode())
    return reader, writer


def head(path, key, size=1000, media_type="application/json"):
    return (
        f"POST {path} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {key}\r\n"
        f"content-type: {media_type}\r\ncontent-length: {size}\r\n\r\n"
    )


async def status_of(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


async def test_the_key_is_checked_before_any_of_the_body_comes(hailwire):
    for path in JSON_PATHS:
        for key in ("", "wrong"):
            reader, _ = await sent(hailwire, head(path, key))
            assert await status_of(reader) == 401, path


async def test_a_body_that_is_declared_too_large_is_413_at_once(hailwire):
    for path in [*JSON_PATHS, "/console/sign-in"]:
        reader, _ = await sent(hailwire, head(path, hailwire.key, 30_000_000))
        assert await status_of(reader) == 413, path


async def test_a_large_or_costly_body_is_413_everywhere(http):
    async def undeclared():
        for _ in range(25):
            yield b" " * 2**20

    for path in JSON_PATHS:
        costly = await http.post(path, json={"arguments": {"items": [0] * 60_000}})
        assert (costly.status_code, "JSON values" in costly.text) == (413, True), path
        assert (await http.post(path, content=undeclared())).status_code == 413, path
    assert (await http.post(CALL_TOOL, json={"tool": "x" * 5_000_000})).status_code == 413
    binary = {"content-type": "application/proto"}
    assert (await http.post(CALL_TOOL, content=bytes(5_000_000), headers=binary)).status_code == 413
    zipped, bomb = {"content-encoding": "gzip"}, gzip.compress(b" " * 7_000_000)
    assert (await http.post(CALL_TOOL, content=bomb, headers=zipped)).status_code == 413


async def test_arguments_that_are_too_large_only_as_text_are_413(http):
    call = {"tool": "desk.count", "arguments": {"items": [], "note": "\1" * 800_000}}
    refused = await http.post(CALL_TOOL, json=call)
    assert (refused.status_code, "4 MiB" in refused.text) == (413, True)


async def test_a2a_takes_a_table_and_refuses_text_that_cannot_fit(http):
    def sending(part):
        params = {"message": {"parts": [{"text": "hi"}, part]}}
        return {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}

    table = {"rows": [{f"c{column}": row for column in range(10)} for row in range(1000)]}
    task = (await http.post("/", json=sending({"data": table}))).json()["result"]["task"]
    assert task["history"][0]["parts"][1]["data"] == table
    for size in (5_000_000, 7_000_000):
        assert (await http.post("/", json=sending({"text": "x" * size}))).status_code == 413


async def test_a_console_form_that_is_too_large_is_413(hailwire, http):
    del http.headers["content-type"]
    await http.post("/console/sign-in", data={"key": hailwire.key})

    assert (await http.post("/console/sign-out", data={"a": "x" * 2**21})).status_code == 413


async def test_large_requests_within_the_limits_work(http):
    async def count(**fields):
        body = gzip.compress(json.dumps({"tool": "desk.count", **fields}).encode())
        reply = await http.post(CALL_TOOL, content=body, headers={"content-encoding": "gzip"})
        return reply.json()["resultJson"]

    assert await count(arguments={"items": [1] * 40_000, "note": '\\",[é' * 99_999}) == "539995"
    assert await count(argumentsJson=json.dumps({"items": [1] * 500_000})) == "500000"


async def test_a_struct_of_too_many_values_is_refused(mesh):
    with pytest.raises(InvalidArgument, match="use arguments_json"):
        await ask(
            mesh, "ToolService/CallTool", tool="desk.count", arguments={"items": [1] * 60_000}
        )


@settings(deadline=None)
@given(st.lists(st.text('\\",[{a', max_size=6), min_size=1, max_size=6), st.integers(0, 40))
def test_values_are_counted_wherever_a_slice_ends(strings, shift):
    text = (" " * (SLICE_BYTES - shift) + json.dumps(strings)).encode()

    asyncio.run(check_json_cost(text, len(strings)))
    with pytest.raises(ResourceExhausted):
        asyncio.run(check_json_cost(text, len(strings) - 1))


async def test_silent_and_half_sent_connections_are_closed(hailwire, monkeypatch):
    monkeypatch.setattr(http_connections, "HEAD_SECONDS", 3)
    monkeypatch.setattr(http_connections, "BODY_SECONDS", 3)
    silent, _ = await sent(hailwire, "")
    half_head, _ = await sent(hailwire, HEALTH)
    half_body, _ = await sent(hailwire, head(CALL_TOOL, hailwire.key) + "{")
    refused, _ = await sent(hailwire, head(CALL_TOOL, "") + "{")
    reused, writer = await sent(hailwire, HEALTH + "\r\n")
    await reused.readuntil(b"ok\n")
    writer.write(b"\r\n")

    async with asyncio.timeout(30):
        assert await silent.read() == b""
        for reader in (half_head, half_body, reused):
            assert (await reader.read()).startswith(b"HTTP/1.1 408")
        assert (await refused.read()).count(b"HTTP/1.1") == 1


async def test_headers_are_bounded(hailwire):
    fitting, _ = await sent(hailwire, f"{HEALTH}a: {'x' * 60_000}\r\n\r\n")
    endless, _ = await sent(hailwire, f"{HEALTH}a: ".ljust(64 * 1024 + 1, "x"))

    assert (await status_of(fitting), await status_of(endless)) == (200, 431)


async def test_silent_connections_give_way_and_busy_ones_do_not(hailwire, http):
    watch = head(
        "/hailwire.v1.RegistryService/WatchAgents", hailwire.key, 7, "application/connect+json"
    )
    silent = [(await sent(hailwire, ""))[0] for _ in range(30)]
    assert (await http.get("/healthz")).status_code == 200
    assert await asyncio.wait_for(silent[0].read(), 8) == b""

    for _ in range(8):
        reader, _ = await sent(hailwire, watch + "\0\0\0\0\2{}")
        assert await status_of(reader) == 200

    assert await status_of((await sent(hailwire, ""))[0]) == 503
