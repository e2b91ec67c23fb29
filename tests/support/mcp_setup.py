"""A server that follows an mcp.json, and entries for that file."""

import json
import sys
from pathlib import Path

from hailwire import Error
from tests.support.installation import Installation
from tests.support.programs import until

STUB = Path(__file__).with_name("mcp_stub.py")


def stub(*tools, **options):
    listed = [{"name": each} if isinstance(each, str) else each for each in tools]
    return {"command": sys.executable, "args": ["-S", str(STUB), json.dumps(listed)], **options}


def write_servers(folder, servers, **top):
    (folder / "draft").write_text(json.dumps({"mcpServers": servers, **top}))
    (folder / "draft").replace(folder / "mcp.json")


async def answer_of(mesh, tool, **arguments):
    """Calls until the tool answers."""

    async def attempt():
        try:
            return await mesh.call(tool, arguments)
        except Error:
            return None

    return await until(attempt)


class Bridged(Installation):
    def __init__(self, folder):
        super().__init__(folder / ".hailwire", toolkits=["mcp"], mcp_file=folder / "mcp.json")
        self.folder = folder

    async def serve(self, servers, *agents, down=(), **top):
        write_servers(self.folder, servers, **top)
        mesh = await (await self.start(*agents)).connect()
        for name in {"mcp", *servers} - set(down):
            await until(lambda name=name: mesh.tools(name))
        return mesh
