import time
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from hailwire.gateways.console.visit import Visit, get, post
from hailwire.rpc.errors import Error, InvalidArgument, NotFound
from hailwire.v1.tool_pb2 import Tool
from hailwire.views.schemas import Schema
from hailwire.views.tools import tools_near
from hailwire.views.values import parse_json, typed_value


@get("/agents")
async def agents(visit: Visit) -> Response:
    return visit.page("agents", agents=await visit.mesh.discover(include_down=True))


@get("/agents/{name}")
async def agent(visit: Visit) -> Response:
    return visit.page(
        "agent", agent=(await visit.ask("RegistryService/GetAgent", name=visit["name"])).agent
    )


@post("/agents/{name}/pause")
async def pause(visit: Visit) -> Response:
    await visit.ask("ControlService/PauseAgent", agent=visit["name"])
    return visit.back()


@post("/agents/{name}/resume")
async def resume(visit: Visit) -> Response:
    await visit.ask("ControlService/ResumeAgent", agent=visit["name"])
    return visit.back()


@get("/tools/{name}")
@post("/tools/{name}")
async def try_tool(visit: Visit) -> Response:
    tool = await _tool(visit)
    schema, start = Schema.of_arguments(tool), time.monotonic()
    result, error = None, None
    if visit.request.method == "POST":
        try:
            result = to_json(
                await visit.mesh.call(tool.name, _arguments(visit, schema)), indent=2
            ).decode()
        except Error as failure:
            error = failure
    return visit.page(
        "tool",
        tool=tool,
        schema=schema,
        result=result,
        error=error,
        faults=error.fields if isinstance(error, InvalidArgument) else {},
        seconds=time.monotonic() - start,
    )


@get("/dead-letters")
async def dead_letters(visit: Visit) -> Response:
    found = await visit.ask_page("BusService/ListDeadLetters")
    return visit.page("dead_letters", found=found)


@get("/dead-letters/{id}")
async def dead_letter(visit: Visit) -> Response:
    found = await visit.ask("BusService/GetDeadLetter", id=visit["id"])
    return visit.page("dead_letter", letter=found.dead_letter)


@post("/dead-letters/{id}/redrive")
async def redrive(visit: Visit) -> Response:
    await visit.ask("BusService/RedriveDeadLetter", id=visit["id"])
    return visit.go(visit.url("/dead-letters"), "The event is back in its queue.")


@post("/dead-letters/{id}/delete")
async def discard(visit: Visit) -> Response:
    await visit.ask("BusService/DeleteDeadLetter", id=visit["id"])
    return visit.go(visit.url("/dead-letters"), "The event is discarded.")


async def _tool(visit: Visit) -> Tool:
    name = visit["name"]
    if tool := (await tools_near(visit.mesh, name)).get(name):
        return tool
    raise NotFound(f"there is no tool {name!r} that this key can call now")


def _arguments(visit: Visit, schema: Schema) -> Any:
    """A field that is left empty is left out. A schema with no fields takes one JSON object."""
    try:
        if not schema.names:
            if not isinstance(whole := parse_json(visit["arguments"].strip() or "{}"), dict):
                raise ValueError("the arguments must be a JSON object")
            return whole
        return {
            name: typed_value(name, [text], schema.field(name))
            for number, name in enumerate(schema.names)
            if (text := visit[f"field{number}"])
        }
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
