"""Models as arguments and results, a sync tool, and a tool that calls other tools."""

from pydantic import BaseModel, Field

from hailwire import Agent, Effect, ToolCall

agent = Agent(
    "reception", description="Checks visitors in and prints badges.", capabilities=["visitors"]
)


class Visitor(BaseModel):
    name: str = Field(min_length=1)
    company: str = ""


class Visit(BaseModel):
    welcome: str
    memory_id: str


# A sync tool runs in a worker thread, so it may block.
@agent.tool(effect=Effect.READ_ONLY)
def badge(visitor: Visitor, width: int = 24) -> str:
    """Lay out a visitor's badge.

    Args:
        visitor: Who will wear it.
        width: In characters.
    """
    lines = [line.center(width) for line in (visitor.name, visitor.company) if line]
    return "\n".join(["=" * width, *lines, "=" * width])


@agent.tool
async def check_in(visitor: Visitor, call: ToolCall) -> Visit:
    """Welcome a visitor and remember the visit."""
    # call.mesh acts for the caller: in their space, and with no grant that they lack.
    welcome = await call.mesh.call("greeter.greet", name=visitor.name, greeting="Welcome")
    note = f"{visitor.name} visited, checked in by {call.caller}."
    saved = await call.mesh.call("save_memory", content=note, tags=["visit"])
    return Visit(welcome=welcome, memory_id=saved["memory"]["id"])
