"""Tools in other languages: a Go server that is dialled, and a TypeScript agent that dials in."""

import asyncio
import re

import pytest

import hailwire as hw
from tests.support.languages import BUILD_SECONDS, go_program, start, typescript_command

pytestmark = [pytest.mark.slow, pytest.mark.timeout(BUILD_SECONDS)]
TOKEN = "sixteen-or-more-characters"
LEASE_SECONDS = 2


@pytest.fixture
def backend_settings():
    return {"lease_seconds": LEASE_SECONDS}


@pytest.fixture
def toolserver():
    return go_program("toolserver")


@pytest.fixture(params=["go", "typescript"])
def example(request):
    """A command, the grants that it needs, its tool, and what that makes of "green tea"."""
    if request.param == "go":
        return [go_program("toolserver")], ["agent:words", "dial:127.0.0.1:*"], "words.count", 2
    return typescript_command("agent"), ["agent:crier"], "crier.shout", "GREEN TEA"


async def test_an_agent_serves_keeps_its_lease_and_returns_after_a_restart(
    example, hailwire, mesh, shell
):
    command, grants, tool, result = example
    agent = await start(shell, hailwire, await hailwire.new_key(grants), *command).says(
        "registered"
    )

    assert await mesh.call(tool, text="green tea") == result
    with pytest.raises(hw.InvalidArgument, match="text"):
        await mesh.call(tool, text=7)

    [before] = await mesh.discover()
    await asyncio.sleep(1.5 * LEASE_SECONDS)  # That nothing happens is the point.
    assert await mesh.discover() == [before]

    await hailwire.restart()
    await agent.says("registered", times=2)
    assert await (await hailwire.connect()).call(tool, text="green tea") == result


async def test_an_agent_without_its_grant_says_so(example, hailwire, shell):
    key = await hailwire.new_key(["tool:*"])
    await start(shell, hailwire, key, *example[0]).says("lacks the grant")


async def test_the_go_server_passes_the_conformance_kit(toolserver, hailwire, shell):
    shell.env |= {"AGENT_TOKEN": TOKEN, "AGENT_LISTEN": "127.0.0.1:0"}
    agent = await start(shell, hailwire, hailwire.key, toolserver).says("registered")
    url = re.search(r"listening on (grpc://\S+)", agent.output)[1]

    report = await shell.hailwire("conformance", url, "--service", "ToolService", "--key", TOKEN)

    assert report.endswith("6 passed, 0 failed, 1 skipped\n"), report
