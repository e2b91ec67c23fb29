"""Remote agents, built on the official Python SDK."""

import asyncio
import base64
import json

import grpc
import pytest
from a2a.helpers.proto_helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import a2a_pb2 as a2a
from a2a.types.a2a_pb2_grpc import add_A2AServiceServicer_to_server
from starlette.applications import Starlette
from starlette.responses import Response

import hailwire as hw
from hailwire.settings import Settings
from hailwire.toolkits.a2a.peers import load_peers
from hailwire.v1 import journal_pb2 as kinds
from tests.support.journals import parked, prompt_of
from tests.support.programs import until
from tests.support.web import web_server

every_binding = pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON", "GRPC"])


class Travel(AgentExecutor):
    def __init__(self, streams, binding):
        self.binding, self.grpc = binding, grpc.aio.server()
        self.streams, self.received, self.cancelled, self.keys = streams, [], [], set()
        self.gate, self.sabotage = asyncio.Event(), None

    async def execute(self, context, events):
        self.received.append(text := context.get_user_input())
        if self.binding == "GRPC":
            sent = dict(context.call_context.state["grpc_context"].invocation_metadata())
            self.keys.add(sent.get("x-api-key", "").encode())
        task = context.current_task or new_task_from_user_message(context.message)
        if not context.current_task:
            await events.enqueue_event(task)
        updater = TaskUpdater(events, task.id, task.context_id)
        await updater.start_work()
        if text == "ask":
            await updater.requires_input(updater.new_agent_message([a2a.Part(text="Where to?")]))
        elif text == "large":
            for name in "123456":
                await updater.add_artifact([a2a.Part(text="x" * 900_000)], artifact_id=name)
            await updater.add_artifact([a2a.Part(text="That is all")])
            await updater.complete()
        elif text == "fail":
            await updater.failed(updater.new_agent_message([a2a.Part(text="no seats")]))
        else:
            await updater.add_artifact([a2a.Part(text="Booked ")], artifact_id="trip")
            if text == "wait":
                await self.gate.wait()
            await updater.add_artifact([a2a.Part(text=text)], artifact_id="trip", append=True)
            await updater.complete()

    async def cancel(self, context, events):
        self.cancelled.append(context.task_id)
        await TaskUpdater(events, context.task_id, context.context_id).cancel()

    def app_at(self, url):
        if self.binding == "GRPC":
            url = f"127.0.0.1:{self.grpc.add_insecure_port('127.0.0.1:0')}"
        card = a2a.AgentCard(
            name="Travel Desk",
            description="Books trips.",
            version="1",
            capabilities={"streaming": self.streams},
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            supported_interfaces=[
                {"url": url, "protocol_binding": self.binding, "protocol_version": "1.0"}
            ],
            skills=[
                {"id": "book trip", "name": "Book", "description": "Books.", "tags": ["travel"]}
                | {"examples": ["Get me to Lisbon", "", *["é" * 2000] * 30]}
            ],
        )
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), card)
        routes = create_agent_card_routes(card)
        if self.binding == "GRPC":
            add_A2AServiceServicer_to_server(GrpcHandler(handler), self.grpc)
        elif self.binding == "JSONRPC":
            routes += create_jsonrpc_routes(handler, "/")
        else:
            routes += create_rest_routes(handler)
        app = Starlette(routes=routes)

        async def serve(scope, receive, send):
            self.keys.add(dict(scope["headers"]).get(b"x-api-key"))
            await (self.sabotage or app)(scope, receive, send)

        return serve


@pytest.fixture
def binding():
    return "JSONRPC"


@pytest.fixture(params=["streaming", "polling"])
async def travel(request, binding):
    travel = Travel(request.param == "streaming", binding)
    async with web_server(travel.app_at) as travel.url:
        await travel.grpc.start()
        yield travel
        travel.gate.set()
        await travel.grpc.stop(None)


@pytest.fixture
async def mesh(unstarted, travel, tmp_path):
    entry = {"agentName": "travel", "url": travel.url, "authHeaderName": "X-Api-Key"}
    entry["authHeaderValueBase64"] = base64.b64encode(b"k3y").decode()
    (file := tmp_path / "agents.json").write_text(json.dumps([entry]))
    mesh = await (await unstarted.set(agents_file=file, remote_silence_seconds=3).start()).connect()
    await until(lambda: mesh.discover("travel"))
    return mesh


@pytest.mark.parametrize("travel", ["polling"], indirect=True)
async def test_a_remote_skill_keeps_the_examples_and_tags_that_fit(mesh):
    [found] = await mesh.discover(query="Lisbon")

    [handler] = found.card.handlers
    assert (handler.examples[0], len(handler.examples)) == ("Get me to Lisbon", 20)
    assert handler.tags == ["travel"]


@every_binding
async def test_a_remote_agent_is_like_a_local_one(unstarted, mesh, travel):
    planner = hw.Agent("planner")

    @planner.task
    async def plan(task):
        return await task.delegate("travel.book_trip", "ask")

    await unstarted.run(planner)
    run = await mesh.start("planner")
    assert (await prompt_of(run)).message.parts[0].text == "Where to?"
    await run.answer("Oslo")
    result = await run.result()

    assert (result.value, result.task.is_untrusted) == ("Booked Oslo", True)
    assert (travel.received, travel.keys) == (["ask", "Oslo"], {b"k3y"})
    direct = await (await mesh.start("travel", "Rome")).result()
    assert [part.text for part in direct.artifacts[0].parts] == ["Booked ", "Rome"]
    with pytest.raises(hw.TaskFailed, match="'travel' failed: no seats"):
        await (await mesh.start("travel", "fail")).result()


@every_binding
async def test_a_task_may_be_larger_than_one_of_our_messages(mesh):
    result = await (await mesh.start("travel", "large")).result()

    assert (result.value, len(result.artifacts)) == ("That is all", 7)


@pytest.mark.parametrize("binding", ["GRPC"])
async def test_a_send_that_cannot_connect_leaves_no_doubt(mesh, travel):
    await travel.grpc.stop(None)

    task = await (await mesh.start("travel", "Oslo")).wait()

    assert task.state == kinds.TASK_STATE_FAILED
    assert "cannot reach" in task.error.message


@every_binding
async def test_a_cancel_is_passed_down(mesh, travel):
    await prompt_of(run := await mesh.start("travel", "ask"))
    await parked(run)

    await run.cancel()

    assert len(await until(lambda: travel.cancelled)) == 1


@pytest.mark.parametrize(
    ("answer", "reason"),
    [(b"<html>", "gave a bad answer"), (b" " * 40_000_000, "over 32 MiB")],
    ids=["wrong", "oversize"],
)
async def test_a_bad_answer_fails_that_task_alone(mesh, travel, answer, reason):
    travel.sabotage = Response(answer, media_type="application/json")
    with pytest.raises(hw.TaskFailed, match=reason):
        await (await mesh.start("travel", "Oslo")).result()

    travel.sabotage = None
    assert (await (await mesh.start("travel", "Oslo")).result()).text == "Booked Oslo"


@pytest.mark.slow
async def test_a_remote_agent_that_falls_silent_fails_the_task(mesh):
    with pytest.raises(hw.TaskFailed, match="gave no news for 3 s"):
        await (await mesh.start("travel", "wait")).result()


@pytest.mark.parametrize("moment", ["sending", "following"])
async def test_after_kill_9_we_reattach_or_ask_but_never_send_again(shell, travel, moment):
    server = await shell.serve()
    assert "Added travel-desk" in await shell.hailwire("agents", "add", travel.url)
    is_sent = asyncio.Event()

    async def swallow(scope, receive, send):
        is_sent.set()
        await travel.gate.wait()

    async with hw.connect(settings=Settings(data=shell.folder / ".hailwire")) as mesh:
        await until(lambda: mesh.discover("travel"))
        travel.sabotage = swallow if moment == "sending" else None
        run = await mesh.start("travel-desk", "wait")
        if moment == "sending":
            await is_sent.wait()
        else:
            await anext(update async for update in run if update.kind == "output")
        server.kill()
        travel.sabotage = None
        travel.gate.set()
        await shell.serve("--grpc", server.grpc)

        if moment == "sending":
            assert (await prompt_of(run)).kind == kinds.PROMPT_KIND_UNKNOWN_OUTCOME
        else:
            assert [part.text for part in (await run.result()).artifacts[0].parts] == [
                "Booked ",
                "wait",
            ]
    assert travel.received == ["wait"] * (moment == "following")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('[{"agentName": "a"}]', "entry 1 of .*url: Field required"),
        ('[{"agentName": "a", "url": "http://a.test", "authHeaderValu": "x"}]', "authHeaderValu"),
        ('[{"agentName": "a", "url": "http://a.test"},]', "not valid JSON"),
        ('[{"agentName": "Travel desk", "url": "http://a.test"}]', "agentName: .* letters, digits"),
        ('[{"agentName": "a", "url": "a.test"}]', "url: must start with http"),
        ("{}", "must hold a JSON list"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, fault):
    (file := tmp_path / "agents.json").write_text(text)

    with pytest.raises(hw.SetupError, match=fault):
        load_peers(Settings(agents_file=file))
