import asyncio

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hailwire import Agent
from hailwire.rpc.errors import NotFound
from hailwire.v1.model_pb2 import ChatMessage, ChatRequest
from hailwire.v1.model_pb2_grpc import ModelServiceStub


async def get(hailwire, key):
    async with httpx.AsyncClient(trust_env=False) as client:
        return await client.get(f"{hailwire.http_url}/metrics", headers={"x-api-key": key})


async def scrape(hailwire):
    families = text_string_to_metric_families((await get(hailwire, hailwire.key)).text)
    return {
        (each.name, *sorted(each.labels.values())): each.value
        for family in families
        for each in family.samples
    }


async def test_it_needs_the_grant(hailwire):
    fitting = await hailwire.new_key(["method:MetricsService/GetMetrics"])
    other = await hailwire.new_key(["tool:*"])

    statuses = [(await get(hailwire, key)).status_code for key in ("", other, fitting)]
    assert statuses == [401, 403, 200]


async def test_calls_are_counted_by_method_and_code(hailwire, mesh):
    await mesh.call("get_local_time")
    for name in ("no.one", "no.other"):
        with pytest.raises(NotFound):
            await mesh.call(name)

    seen, method = await scrape(hailwire), "ToolService/CallTool"
    assert seen["hailwire_calls_total", "OK", method] == 1
    assert seen["hailwire_calls_total", "NOT_FOUND", method] == 2
    assert seen["hailwire_call_duration_seconds_bucket", "+Inf", method] == 3
    assert seen["hailwire_call_duration_seconds_sum", method] > 0
    assert seen["hailwire_open_calls", method] == 0
    assert seen["hailwire_open_calls", "BusService/Exchange"] == 1


async def test_tasks_are_counted_as_queued_or_running(hailwire, mesh):
    agent, has_begun = Agent("slow", task_concurrency=1), asyncio.Event()

    @agent.task
    async def work(task):
        has_begun.set()
        await asyncio.Event().wait()

    await hailwire.run(agent)
    for _ in range(3):
        await mesh.start("slow.work")
    await has_begun.wait()

    seen = await scrape(hailwire)
    assert (seen["hailwire_tasks", "queued"], seen["hailwire_tasks", "running"]) == (2, 1)


async def test_tokens_are_counted_by_model(unstarted, model_url):
    hailwire = await unstarted.set(llm_endpoint=model_url, llm_model_id="usual").start()
    request = ChatRequest(messages=[ChatMessage(role="user", text="Hello")])
    async for _ in ModelServiceStub(hailwire.server.mesh.channel).Chat(request):
        pass

    seen = await scrape(hailwire)
    assert seen["hailwire_tokens_total", "input", "usual"] == 100
    assert seen["hailwire_tokens_total", "output", "usual"] == 10
