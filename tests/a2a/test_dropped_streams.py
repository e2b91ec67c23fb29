import asyncio
from contextlib import aclosing

import pytest
from a2a.types import a2a_pb2 as a2a

from hailwire import Agent
from tests.support.a2a_clients import fold, request, texts


def counted_to(last):
    return {"output": "".join(f"{number} " for number in range(1, last + 1))}


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON", "GRPC"])
async def test_a_client_that_leaves_loses_nothing(hailwire, mesh, official, binding):
    agent, gates = Agent("counter"), {4: asyncio.Event(), 8: asyncio.Event()}

    @agent.task
    async def count(task):
        for number in range(1, 11):
            if number in gates:
                await gates[number].wait()
            await task.emit(f"{number} ")

    async def connect():
        return await official(agent="counter", binding=binding, streaming=True)

    async def start_and_leave():
        client, events = await connect(), []
        async with aclosing(client.send_message(request())) as stream:
            while fold(events)[0] != counted_to(3):
                events.append(await anext(stream))
        await client.close()
        return events[0].task.id

    await hailwire.run(agent)
    first, second = await start_and_leave(), await start_and_leave()
    gates[4].set()
    async for update in mesh.task(first):
        if update.text == "7 ":
            break

    client = await connect()
    stream = client.subscribe(a2a.SubscribeToTaskRequest(id=first))
    snapshot = await anext(stream)
    gates[8].set()
    later = [event async for event in stream]
    await mesh.task(second).result()
    found = await client.get_task(a2a.GetTaskRequest(id=second))

    assert texts(snapshot.task) == counted_to(7)
    assert fold([snapshot, *later]) == (counted_to(10), a2a.TASK_STATE_COMPLETED)
    assert (texts(found), found.status.state) == (counted_to(10), a2a.TASK_STATE_COMPLETED)
