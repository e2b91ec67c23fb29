"""To an A2A caller, a line of restarts is one task, and undoing is the agent's own business."""

import pytest
from a2a.types import a2a_pb2 as a2a

from tests.a2a.test_push import receiver  # noqa: F401
from tests.support.a2a_clients import fold, texts
from tests.support.journals import parked, prompt_of
from tests.support.programs import until
from tests.support.workflows import workflows


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
async def hailwire(unstarted):
    return await unstarted.set(push_allowed_networks=["127.0.0.1/32"]).start(workflows())


@pytest.fixture
async def client(official):
    return await official(agent="flows")


async def test_get_list_answer_and_cancel_keep_to_the_first_id(client, mesh):
    task = await client.send()
    assert (await mesh.task(task.id).get(latest=False)).next_id

    answers = [await client.send("a", task_id=task.id, message_id="m") for _ in range(2)]

    got = await client.get_task(a2a.GetTaskRequest(id=task.id))
    for each in (*answers, got, *(await client.list_tasks(a2a.ListTasksRequest())).tasks):
        assert (each.id, each.status.state) == (task.id, a2a.TASK_STATE_INPUT_REQUIRED)
        assert each.status.message.parts[0].text == "Round 2?"
        assert "private" not in str(each)
    assert len((await client.list_tasks(a2a.ListTasksRequest())).tasks) == 1
    cancelled = await client.cancel_task(a2a.CancelTaskRequest(id=task.id))
    assert (cancelled.id, cancelled.status.state) == (task.id, a2a.TASK_STATE_CANCELED)


async def test_a_repeated_message_gets_the_same_answer_after_a_restart(client):
    task = await client.send()
    first, again = [await client.send("stop", task_id=task.id, message_id="m") for _ in range(2)]
    assert first == again

    first, again = [await client.send(skill="twice", message_id="n") for _ in range(2)]
    assert first == again
    assert texts(first) == {"result": "the end"}


async def test_streams_go_on_through_restarts(official, client):
    streaming = await official(agent="flows", streaming=True)
    first = await streaming.stream()
    assert fold(first) == ({"output": "warming up"}, a2a.TASK_STATE_INPUT_REQUIRED)
    events = streaming.subscribe(a2a.SubscribeToTaskRequest(id=(task_id := first[0].task.id)))
    seen = [await anext(events)]

    for answer in ("a", "stop"):
        await client.send(answer, task_id=task_id)

    seen += [event async for event in events]
    assert fold(seen) == ({"output": "round 2", "result": "a stop"}, a2a.TASK_STATE_COMPLETED)
    statuses = [e.status_update for e in (*first, *seen) if e.HasField("status_update")]
    assert {each.task_id for each in statuses} == {task_id}
    assert not {a2a.TASK_STATE_SUBMITTED, a2a.TASK_STATE_COMPLETED}.intersection(
        each.status.state for each in statuses[:-1]
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_push_outlasts_the_first_task_and_the_server(hailwire, official, receiver):  # noqa: F811
    client = await official(agent="flows")
    setting = {"task_push_notification_config": {"url": receiver.url}}
    task = await client.send(configuration=setting)
    await until(lambda: fold(receiver.events)[1] == a2a.TASK_STATE_INPUT_REQUIRED)
    await hailwire.server.mesh.task(task.id).delete()
    await hailwire.stop()
    await hailwire.start(workflows())
    client = await official(agent="flows")

    assert texts(await client.send("stop", task_id=task.id))["result"] == "stop"

    await until(lambda: fold(receiver.events)[1] == a2a.TASK_STATE_COMPLETED)
    assert fold(receiver.events)[0]["result"] == "stop"
    assert {e.status_update.task_id or e.artifact_update.task_id for e in receiver.events} == {
        task.id
    }
    listing = a2a.ListTaskPushNotificationConfigsRequest(task_id=task.id)
    [config] = (await client.list_task_push_notification_configs(listing)).configs
    await client.delete_task_push_notification_config(
        a2a.DeleteTaskPushNotificationConfigRequest(task_id=task.id, id=config.id)
    )
    assert not (await client.list_task_push_notification_configs(listing)).configs


async def test_a_file_from_before_a_restart_can_be_fetched(official, http):
    events = await (await official(agent="flows", streaming=True)).stream(skill="attach")
    [url] = [p.url for e in events for p in e.artifact_update.artifact.parts if p.url]

    assert (await http.get(url)).content == b"early"


async def test_cancelling_again_gives_up_no_compensation(client, mesh):
    task = await client.send("wait", "trip", {"return_immediately": True})
    await parked(run := mesh.task(task.id))
    await client.cancel_task(a2a.CancelTaskRequest(id=task.id))
    prompt = await prompt_of(run)

    again = await client.cancel_task(a2a.CancelTaskRequest(id=task.id))

    assert again.status.state == a2a.TASK_STATE_AUTH_REQUIRED
    assert "refuses" not in str(again)
    assert (await prompt_of(run)).id == prompt.id


async def test_an_open_question_keeps_its_message_id_when_the_task_parks(official, client, mesh):
    streaming = await official(agent="flows", streaming=True)
    first, *_, asked = await streaming.stream()
    await parked(mesh.task((await mesh.task(first.task.id).get()).id))

    got = await client.get_task(a2a.GetTaskRequest(id=first.task.id))
    assert got.status.message == asked.status_update.status.message
