from hailwire.sdk.mesh import Mesh
from hailwire.v1.tool_pb2 import Tool


async def tools_near(mesh: Mesh, name: str) -> dict[str, Tool]:
    """The tools, by name, of whichever agent would offer this one."""
    agent, dot, _ = name.partition(".")
    return {tool.name: tool for tool in await mesh.tools(agent if dot else "")}
