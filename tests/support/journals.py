from hailwire import Agent
from hailwire.v1.task_pb2 import ListTasksRequest
from tests.support.programs import until


async def parked(run):
    async def task_once_parked():
        task = await run.get()
        return task.is_parked and task

    return await until(task_once_parked)


async def prompt_of(run):
    [prompt] = (await run.wait()).prompts
    return prompt


async def listed(mesh, **filters):
    return (await mesh.send("TaskService/ListTasks", ListTasksRequest(**filters))).tasks


async def journal(run):
    """The updates of a finished task."""
    return [update async for update in run]


def agent_of(handler, **options):
    """An agent named `a` with this one handler."""
    agent = Agent("a", **options)
    agent.task(name="work")(handler)
    return agent
