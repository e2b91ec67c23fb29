import json
import signal
from uuid import uuid4

import grpc
import httpx
import pytest
from mcp import Client, StdioServerParameters

import hailwire as hw
from hailwire.settings import Settings
from hailwire.v1.task_pb2 import StartTaskRequest
from hailwire.v1.task_pb2_grpc import TaskServiceStub
from tests.observability.collector import CALL_TOOL, TRACEPARENT, Receiver, attributes
from tests.support.commands import HAILWIRE
from tests.support.programs import until
from tests.support.web import web_server

AGENT = """
import sys
from hailwire import Agent, ToolCall
from hailwire.sdk.models import complete
from hailwire.v1.model_pb2 import ChatMessage, ChatRequest

agent = Agent("shop")

@agent.tool
async def think(call: ToolCall) -> str:
    request = ChatRequest(messages=[ChatMessage(role="user", text="Zugzwang")])
    return (await complete(call.mesh, request)).message.text

@agent.tool
async def fail() -> None:
    raise ValueError("Zugzwang")

@agent.tool
async def imported() -> list[str]:
    return [name for name in sys.modules if name.startswith(("opentelemetry", "prometheus"))]

@agent.task
async def order(task):
    await task.ask("Zugzwang?")
    return await task.call("shop.think")

@agent.task
async def relay(task):
    return await task.mesh.call("shop.think")
"""
PROGRAM = f"""
import asyncio
import hailwire
from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
agent = hailwire.Agent("own")

@agent.tool
async def look() -> None:
    trace.get_tracer("own").start_span("inside").end()

async def main():
    caller = propagate.extract({json.dumps({"traceparent": TRACEPARENT})})
    async with hailwire.connect() as mesh, agent.serve(mesh):
        with trace.get_tracer("own").start_as_current_span("outside", caller):
            await mesh.call("own.look")

asyncio.run(main())
"""


@pytest.fixture
def shop(shell):
    (shell.folder / "shop.py").write_text(AGENT)
    shell.env = {name: value for name, value in shell.env.items() if not name.startswith("OTEL_")}
    shell.settings = Settings(data=shell.folder / ".hailwire")
    return shell


@pytest.fixture
async def receiver(shop, model_url):
    receiver = Receiver()
    async with web_server(receiver.app_at) as url:
        shop.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        shop.env |= {"LLM_ENDPOINT": model_url, "LLM_MODEL_ID": "usual"}
        yield receiver


async def post(shop, server, tool, traceparent=TRACEPARENT):
    headers = {"x-api-key": shop.settings.client_key(), "traceparent": traceparent}
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        url = f"http://{server.http}/{CALL_TOOL}"
        return await client.post(url, json={"tool": tool}, headers=headers)


async def start(shop, server, handler):
    headers = [("x-api-key", shop.settings.client_key()), ("traceparent", TRACEPARENT)]
    request = StartTaskRequest(agent="shop", handler=handler)
    async with grpc.aio.insecure_channel(server.grpc) as channel:
        return (await TaskServiceStub(channel).StartTask(request, metadata=headers)).task.id


async def test_a_trace_outlasts_a_restart_and_reaches_the_model(shop, receiver):
    server = await shop.serve()
    await shop.run_agents("shop.py")
    task_id = await start(shop, server, "order")
    await shop.hailwire("tasks", "watch", task_id, "--until-prompt")
    await until(lambda: receiver.path_to("invoke_agent shop"))
    server.kill()
    await shop.serve("--grpc", server.grpc)
    await shop.hailwire("tasks", "answer", task_id, "yes")

    await until(lambda: receiver.path_to("chat usual"))
    assert receiver.path_to("chat usual") == [
        "hailwire.v1.TaskService/StartTask",
        CALL_TOOL,
        "execute_tool shop.think",
        "hailwire.v1.ModelService/Chat",
        "chat usual",
    ]
    assert attributes(receiver.named("chat usual")[0])["gen_ai.usage.input_tokens"] == 100
    assert b"Zugzwang" not in receiver.raw


async def test_a_trace_crosses_a_broker(shop, receiver, nats):
    shop.env["HAILWIRE_BROKER_PREFIX"] = uuid4().hex
    server = await shop.serve("--broker", nats.url)
    await shop.run_agents("shop.py", "--url", nats.url, "--key", shop.settings.client_key())
    await start(shop, server, "relay")

    await until(lambda: receiver.path_to("chat usual"))
    assert {"invoke_agent shop", "execute_tool shop.think"} < set(receiver.path_to("chat usual"))


async def test_a_failure_over_http_is_sent_at_exit_with_only_its_code(shop, receiver):
    shop.env["OTEL_BSP_SCHEDULE_DELAY"] = "600000"
    server = await shop.serve("shop.py")
    await post(shop, server, "shop.fail")
    assert (await post(shop, server, "get_local_time", "nonsense")).status_code == 200
    server.signal(signal.SIGTERM)
    assert await server.status() == 0

    assert receiver.path_to("execute_tool shop.fail") == [CALL_TOOL, "execute_tool shop.fail"]
    assert "error.type" in attributes(receiver.named(CALL_TOOL)[0])
    assert b"Zugzwang" not in receiver.raw


async def test_a_program_with_its_own_set_up_is_part_of_the_trace(shop, receiver):
    await shop.serve()
    await shop.output("python", "-c", PROGRAM)

    path = await until(lambda: receiver.path_to("inside"))
    assert path == ["outside", CALL_TOOL, "execute_tool own.look", "inside"]


async def test_mcp_on_standard_input_passes_a_trace_on(shop, receiver):
    await shop.serve("shop.py")
    command = StdioServerParameters(
        command=HAILWIRE[0], args=[*HAILWIRE[1:], "mcp", "serve"], cwd=shop.folder
    )
    async with Client(command) as client:
        await client.call_tool("shop__think", meta={"traceparent": TRACEPARENT})

    await until(lambda: receiver.path_to("chat usual"))


async def test_spans_can_be_sent_over_grpc(shop, receiver):
    async def export(body, _):
        receiver.add(body)
        return b""

    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    collector = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service, methods)])
    url = f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    shop.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    await collector.start()
    try:
        await post(shop, await shop.serve(), "get_local_time")
        await until(lambda: receiver.path_to(CALL_TOOL))
    finally:
        await collector.stop(None)


async def test_nothing_is_imported_unless_asked_for(shop):
    await shop.serve("shop.py")
    async with hw.connect(settings=shop.settings) as mesh:
        assert await mesh.call("shop.imported") == []
