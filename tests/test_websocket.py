"""The Exchange stream over a WebSocket. The conformance kit checks the calls that it carries."""

import asyncio
import contextlib
from http import HTTPStatus

import pytest
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets import ConnectionClosed, InvalidStatus
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

import hailwire as hw
from hailwire.gateways.websocket_endpoint import WebSocketEndpoint
from hailwire.rpc.auth.key_secrets import format_secret, parse_secret
from hailwire.v1.bus_pb2 import ExchangeRequest, ExchangeResponse
from hailwire.v1.envelope_pb2 import ENVELOPE_KIND_CALL
from tests.support.calls import ask
from tests.support.journals import agent_of, prompt_of

PATH = "/hailwire.v1.BusService/Exchange"


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
def url(hailwire):
    return hailwire.http_url.replace("http", "ws")


async def test_a_task_goes_on_over_it_through_a_server_restart(hailwire, url):
    async def work(task):
        return len((await task.ask("?")).text)

    mesh = await hailwire.connect(url=url)
    await hailwire.run(agent_of(work), mesh)
    await prompt_of(run := await mesh.start("a"))
    result = asyncio.ensure_future(run.result())

    await hailwire.restart()
    await run.answer("x" * 4_000_000)

    assert (await result).value == 4_000_000


async def test_a_wrong_key_is_refused_and_a_revoked_one_is_cut_off(hailwire, mesh, url):
    wrong = format_secret(bytes(32), parse_secret(hailwire.key).server_public_key)
    with pytest.raises(hw.Unauthenticated, match="unknown here"):
        await hailwire.connect(wrong, url)
    guest = await hailwire.connect(await hailwire.new_key(["*"], name="guest"), url)
    peer = await guest.connection.peer()

    await ask(mesh, "KeyService/RevokeKey", key="guest")

    assert isinstance(await peer.closed, hw.Unauthenticated)


async def test_a_browser_gives_its_key_as_a_subprotocol_from_an_allowed_origin(hailwire, url):
    offered = ["hailwire.v1", hailwire.key]
    listing = {
        "kind": ENVELOPE_KIND_CALL,
        "call_id": 1,
        "method": "/hailwire.v1.KeyService/ListKeys",
    }

    async with connect(url + PATH, subprotocols=offered, origin=hailwire.http_url) as socket:
        await socket.recv()
        await socket.send(ExchangeRequest(envelopes=[listing]).SerializeToString())
        [reply] = ExchangeResponse.FromString(await socket.recv()).envelopes

    assert (socket.subprotocol, b"owner" in reply.payload) == ("hailwire.v1", True)
    with pytest.raises(InvalidStatus, match="403"):
        await connect(url + PATH, subprotocols=offered, origin="http://other.example")


@pytest.mark.parametrize(("message", "code"), [("text", 4003), (b"\xff", 4003), (5_000_000, 1009)])
async def test_a_bad_frame_closes_the_socket_with_its_cause(hailwire, url, message, code):
    async with connect(url + PATH, subprotocols=["hailwire.v1", hailwire.key]) as socket:
        await socket.recv()
        with contextlib.suppress(ConnectionClosed):
            await socket.send(bytes(message) if isinstance(message, int) else message)
        await socket.wait_closed()

    # The rest of a large message can reset the connection before its close frame is read.
    assert socket.close_code in (code, 1006 if code == 1009 else code)


async def test_the_key_follows_no_redirect(hailwire, url):
    def redirect(connection, request):
        response = connection.respond(HTTPStatus.FOUND, "")
        response.headers["location"] = url + PATH
        return response

    async with serve(None, "127.0.0.1", 0, process_request=redirect) as other:
        with pytest.raises(hw.NotDelivered, match="302"):
            await hailwire.connect(url=f"ws://127.0.0.1:{other.sockets[0].getsockname()[1]}")


async def test_a_handshake_that_meets_the_shutdown_logs_no_error(
    hailwire, url, monkeypatch, caplog
):
    has_arrived, is_closing = asyncio.Event(), asyncio.Event()
    answer, shut_down = WebSocketEndpoint.__call__, WebSocketsSansIOProtocol.shutdown

    async def answer_late(*arguments):
        has_arrived.set()
        await is_closing.wait()
        await answer(*arguments)

    monkeypatch.setattr(WebSocketEndpoint, "__call__", answer_late)
    monkeypatch.setattr(
        WebSocketsSansIOProtocol, "shutdown", lambda each: is_closing.set() or shut_down(each)
    )
    connecting = asyncio.ensure_future(connect(url + PATH))
    await has_arrived.wait()

    await hailwire.stop()

    with pytest.raises(InvalidStatus):
        await connecting
    assert not [each for each in caplog.records if each.levelname == "ERROR"]
