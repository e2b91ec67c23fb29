"""Each runaway here ends by itself, and stays small, even if its limit fails."""

import asyncio
import io
import json
import socket
import sys
from pathlib import Path
from uuid import uuid4

import pytest

from hailwire import Agent
from hailwire.rpc import errors
from hailwire.settings import Settings
from hailwire.toolkits.scripts.checks import check
from hailwire.toolkits.scripts.hosting import hosted
from hailwire.v1.script_pb2 import SCRIPT_LIMIT_TIME, ExecuteScriptRequest
from hailwire.v1.script_pb2_grpc import ScriptServiceStub, add_ScriptServiceServicer_to_server
from hailwire.v1.tool_pb2 import EFFECT_READ_ONLY
from tests.support.programs import program, until

TOOL = "scripts.execute_python_script"
SMALL = {"memory_megabytes": 96, "disk_megabytes": 2, "processes": 6, "output_kilobytes": 4}
NAMED_SLEEPER = """import ctypes, os, time
os.fork() or os.setsid()
ctypes.CDLL(None).prctl(15, {name!r}.encode())
time.sleep(40)"""


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
async def hailwire(unstarted):
    program("bwrap")
    return await unstarted.set(toolkits=["scripts"], scripts=SMALL | {"concurrency": 2}).start()


@pytest.fixture
def run(mesh):
    return lambda script, **more: mesh.call(TOOL, script=script, **more)


def count_named(name):
    count = 0
    for status in Path("/proc").glob("[0-9]*/stat"):
        try:
            text = status.read_text()
        except OSError:
            continue
        count += f"({name}) " in text and ") Z " not in text
    return count


async def test_a_script_reads_its_input_and_needs_no_approval(mesh, run):
    result = await run(
        "import sqlite3, ssl, zlib; print(input().upper()); exit(3)", input_data="thé"
    )

    assert (result["stdout"], result["stderr"], result["exit_code"]) == ("THÉ\n", "", 3)
    [tool] = [each for each in await mesh.tools() if each.name == TOOL]
    assert (tool.effect, tool.needs_approval) == (EFFECT_READ_ONLY, False)


async def test_threads_pools_and_asyncio_work(run):
    script = """import asyncio, multiprocessing
def double(n): return 2 * n
with multiprocessing.Pool(1) as pool: print(pool.map(double, [1, 2]))
asyncio.run(asyncio.sleep(0))"""
    result = await run(script)
    assert (result["stdout"], result["stderr"]) == ("[2, 4]\n", "")


async def test_faults_are_reported(run):
    failed = await run("print('a')\n1 / 0")
    assert (failed["stdout"], failed["exit_code"]) == ("a\n", 1)
    assert "line 2" in failed["stderr"]
    assert "<string>" not in failed["stderr"]
    assert "SyntaxError" in (await run("def"))["stderr"]
    assert (await run("import os; os.write(1, b'\\xff')"))["stdout"] == "\ufffd"
    for bad in ({"script": ""}, {"script": "1", "timeout_seconds": 301}, {"script": "1", "x": 1}):
        with pytest.raises(errors.InvalidArgument):
            await run(**bad)


async def test_it_sees_nothing_of_the_host(run, hailwire):
    paths = [__file__, hailwire.settings.data, Path(sys.prefix, "pyvenv.cfg"), "/etc/passwd"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = f"""import glob, os, socket
print(dict(os.environ), os.getuid() == 0, [p for p in {[*map(str, paths)]} if os.path.exists(p)])
print(glob.glob(os.path.dirname(os.__file__) + "/*-packages/*"))
print([p for p in ("/", "/dev", os.path.dirname(os.__file__)) if os.access(p, os.W_OK)])
socket.create_connection({listener.getsockname()}, 1)"""
        result = await run(script)
    assert result["stdout"] == "{} False []\n[]\n[]\n"
    assert "PermissionError" in result["stderr"]


async def test_files_go_in_and_only_plain_ones_come_out(mesh, run):
    given = await mesh.upload(b"tea,7", name="../../prices.csv")
    script = """import os
open("output/loud.csv", "w").write(open("input/prices.csv").read().upper())
os.symlink("/tmp/script.py", "output/link"); os.mkfifo("output/pipe"); os.mkdir("output/folder")
open("output/with-holes", "w").truncate(2**21)"""

    result = await run(script, file_ids=[given.id])

    [made] = result["files"]
    await mesh.download(made["id"], copy := io.BytesIO())
    assert (made["name"], copy.getvalue()) == ("loud.csv", b"TEA,7")
    assert result["skipped_files"] == ["folder", "link", "pipe", "with-holes"]
    assert not (await run("import os; os.rmdir('output'); os.symlink('.', 'output')"))["files"]
    with pytest.raises(errors.NotFound):
        await mesh.space("other").call(TOOL, script="1", file_ids=[given.id])
    with pytest.raises(errors.InvalidArgument, match="2 MB"):
        await run("1", file_ids=[(await mesh.upload(bytes(2**21 + 1))).id])


async def test_a_caller_that_may_not_store_files_still_gets_the_rest(hailwire):
    mesh = await hailwire.connect_as([f"tool:{TOOL}"])
    result = await mesh.call(TOOL, script="open('output/a', 'w').close(); print(1)")
    assert (result["stdout"], result["files"], result["skipped_files"]) == ("1\n", [], ["a"])


async def test_excess_fails_inside_the_script(run):
    cases = {
        "bytearray(150 * 2**20)": "MemoryError",
        "for n in range(4): open(f'f{n}', 'wb').write(bytes(2**20))": "No space left",
        "import os, time\nfor _ in range(12): os.fork() or exit(time.sleep(3))": "BlockingIOError",
        "import os; os.memfd_create('m')": "not implemented",
        "import mmap; mmap.mmap(-1, 4096)": "not implemented",
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))": "not allowed",
    }
    for script, fault in cases.items():
        assert fault in (await run(script))["stderr"], script


@pytest.mark.slow
async def test_a_runaway_is_stopped_and_reported(run):
    cases = {
        "TIME": "",
        "OUTPUT": "print('x' * 100_000)",
        "MEMORY": "os.fork() and os.fork(); held = b'x' * (45 * 2**20)",
        "FILES": "for n in range(11_000): open(str(n), 'w').close()",
    }
    for limit, line in cases.items():
        script = f"import os, time\nprint('began')\n{line}\ntime.sleep(15)"
        result = await run(script, timeout_seconds=3 if limit == "TIME" else 10)
        assert (result["stopped_by"], result["exit_code"]) == (f"SCRIPT_LIMIT_{limit}", -9)
        assert result["stdout"].startswith("began\n")
        assert len(result["stdout"]) <= 4096


async def test_scripts_wait_their_turn_and_die_when_cancelled(run):
    name = uuid4().hex[:15]
    calls = [asyncio.create_task(run(NAMED_SLEEPER.format(name=name))) for _ in range(2)]
    await until(lambda: count_named(name) == 4)
    third = asyncio.create_task(run("print(1)"))
    assert not (await asyncio.wait([third], timeout=0.3))[0]

    for call in calls:
        call.cancel()

    await until(lambda: count_named(name) == 0, 5)
    assert (await third)["stdout"] == "1\n"


@pytest.mark.slow
async def test_a_script_dies_with_its_server(tmp_path):
    program("bwrap")
    name = uuid4().hex[:15]
    host = f"""import asyncio
from hailwire.testing import local_mesh
from hailwire.settings import Settings
from hailwire.toolkits.scripts.hosting import hosted
async def main():
    async with local_mesh() as mesh, hosted(Settings(), mesh):
        await mesh.call({TOOL!r}, script={NAMED_SLEEPER.format(name=name)!r})
asyncio.run(main())"""
    env = {"TMPDIR": str(tmp_path), "PATH": str(Path(program("bwrap")).parent)}
    server = await asyncio.create_subprocess_exec(sys.executable, "-c", host, env=env)
    try:
        await until(lambda: count_named(name) == 2)
    finally:
        server.kill()
        await server.wait()
    await until(lambda: count_named(name) == 0, 5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "nats"])
async def test_a_stock_stub_reaches_an_agent_that_runs_apart(unstarted):
    program("bwrap")
    hailwire = await unstarted.set(toolkits=[]).start()
    grants = ["service:hailwire.v1.ScriptService/*", "method:FileService/*"]
    stub = ScriptServiceStub((await hailwire.connect_as(grants)).channel)
    script = "import time; open('output/a', 'w').close(); print(1); time.sleep(15)"

    async with hosted(Settings(), await hailwire.connect()):
        result = await stub.ExecuteScript(ExecuteScriptRequest(script=script), timeout=5)
        stranger = ScriptServiceStub((await hailwire.connect_as(["tool:x.*"])).channel)
        with pytest.raises(errors.PermissionDenied):
            await stranger.ExecuteScript(ExecuteScriptRequest(script="1"))

    assert (result.stdout, result.stopped_by) == ("1\n", SCRIPT_LIMIT_TIME)
    assert result.files[0].name == "a"


async def test_grpcurl_runs_a_script(hailwire):
    process = await asyncio.create_subprocess_exec(
        *(program("grpcurl"), "-plaintext", "-H", f"authorization: Bearer {hailwire.key}"),
        *("-d", '{"script": "print(42)"}', hailwire.settings.grpc),
        "hailwire.v1.ScriptService/ExecuteScript",
        stdout=asyncio.subprocess.PIPE,
    )
    assert json.loads((await process.communicate())[0]) == {"stdout": "42\n"}


async def test_no_other_agent_may_serve_the_contract(unstarted):
    class Impostor:
        async def ExecuteScript(self, request, context): ...  # noqa: N802

    agent = Agent("impostor")
    agent.service(add_ScriptServiceServicer_to_server, Impostor())
    with pytest.raises(errors.InvalidArgument, match="package of your own"):
        await (await unstarted.set(toolkits=[]).start()).run(agent)


async def test_with_no_sandbox_there_is_no_tool(unstarted, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    hailwire = await unstarted.set(toolkits=["scripts"], scripts={"sandbox": "bubblewrap"}).start()

    assert TOOL not in [each.name for each in await (await hailwire.connect()).tools()]
    assert "apt-get install bubblewrap" in caplog.text
    assert not (await check(hailwire.settings))[0][1]
    assert "processes" in (await check(Settings(scripts={"processes": 0})))[0][2]


@pytest.mark.parametrize("engine", ["docker", "podman"])
async def test_an_engine_is_asked_for_the_limits(engine, monkeypatch, tmp_path):
    (fake := tmp_path / engine).write_text('#!/bin/sh\necho "$@" >"$0.log"\necho No such image >&2')
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    [(_, is_well, said)] = await check(Settings(scripts={"sandbox": engine}))

    assert not is_well
    assert f"No such image; start it, and run `{engine} pull python:" in said
    words = set(fake.with_suffix(".log").read_text().split())
    assert {"--network=none", "--read-only", "--pids-limit=17", "--memory=672m"} <= words
