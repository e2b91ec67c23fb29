"""A real server whose data folder is on a small file system that fills."""

import asyncio
import contextlib
import re
import signal
from contextlib import asynccontextmanager
from uuid import uuid4

import httpx
import pytest

import hailwire as hw
from hailwire.rpc.method import method_at
from hailwire.server.full_disk import GROWING_PATHS
from hailwire.v1.file_pb2 import UploadFileRequest
from hailwire.v1.journal_pb2 import TASK_STATE_CANCELED
from hailwire.v1.memory_pb2 import ForgetMemoryRequest, SaveMemoryRequest
from tests.support.commands import HAILWIRE
from tests.support.journals import prompt_of
from tests.support.programs import until
from tests.support.small_disk import small_disk

MIB = 2**20
RESTARTED = "start again from the database"


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", 64) as disk:
        yield disk


class Shop:
    """Its steps are unsafe, and return only when the test lets them."""

    def __init__(self):
        self.agent, self.effects, self.may_end = hw.Agent("shop"), [], asyncio.Event()

        @self.agent.tool
        async def make(size: int) -> str:
            self.effects.append(size)
            await self.may_end.wait()
            return "x" * size

        @self.agent.task
        async def step(task):
            return len(await task.step("make", make, int(task.text)))

        @self.agent.task
        async def call(task):
            return len(await task.call("shop.make", size=int(task.text)))

        @self.agent.task
        async def keep(task):
            return len(task.text)

        @self.agent.task
        async def ask(task):
            return await task.ask("Well?")


@asynccontextmanager
async def serving(shell, disk, *more):
    options = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", "--data", disk.path / "data"]
    shell.env |= {"HAILWIRE_TOOLKITS": "", "HAILWIRE_DRAIN_SECONDS": "1"}
    server = shell.start(*disk.enter, f"--wd={shell.folder}", *HAILWIRE, "serve", *options, *more)
    await server.says("Ctrl-C stops")
    grpc, http = re.findall(r"(?:gRPC|HTTP) +(\w+://\S+)", server.output)
    key = (disk / "data/owner.key").read_text().strip()
    shell.env |= {"HAILWIRE_URL": grpc, "HAILWIRE_KEY": key}
    async with hw.connect(grpc, key=key) as mesh, httpx.AsyncClient(trust_env=False) as client:

        async def health_is(status):
            return (await client.get(f"{http}/healthz")).status_code == status

        server.becomes = lambda status: until(lambda: health_is(status))
        server.shop = Shop()
        async with server.shop.agent.serve(mesh, drain_seconds=0):
            yield server, mesh


async def result_of(run):
    async with asyncio.timeout(30):
        return (await run.result()).value


def test_the_refused_methods_exist():
    for path in GROWING_PATHS:
        assert not method_at(path).streams_requests


async def test_a_file_system_that_reports_no_size_is_not_taken_for_full(shell, tmp_path):
    with small_disk(tmp_path / "disk", 0) as unlimited:
        assert unlimited.free_bytes == 0
        async with serving(shell, unlimited) as (server, mesh):
            assert await result_of(await mesh.start("shop.keep", "abc")) == 3
            await server.becomes(200)


@pytest.mark.slow
async def test_publishing_is_refused_with_a_broker_too(shell, disk, nats):
    broker = ["--broker", nats.url]
    shell.env |= {"HAILWIRE_BROKER_PREFIX": uuid4().hex}
    async with serving(shell, disk, *broker) as (server, mesh):
        disk.fill(leaving=2 * MIB)
        await server.becomes(503)
        with pytest.raises(hw.ResourceExhausted, match="disk is full"):
            await mesh.publish("jobs", 1)

        disk.empty()
        await server.becomes(200)
        await mesh.publish("jobs", 1)


async def test_a_result_that_does_not_fit_waits_and_harms_no_other_task(shell, disk, caplog):
    async with serving(shell, disk) as (server, mesh):
        shop, size = server.shop, 3 * MIB
        large = [await mesh.start(f"shop.{each}", str(size)) for each in ("step", "call")]
        small = [await mesh.start("shop.step", "1") for _ in range(10)]
        await until(lambda: len(shop.effects) == 12)
        disk.fill(leaving=2 * MIB)
        await server.becomes(503)
        shop.may_end.set()

        assert [await result_of(run) for run in small] == [1] * 10
        await until(lambda: f"task {large[0].id} is waiting to be journaled" in caplog.text)
        with pytest.raises(hw.ResourceExhausted, match=r"disk is full.*tasks prune"):
            await mesh.start("shop.keep")
        disk.empty()
        assert [await result_of(run) for run in large] == [size] * 2
        await server.becomes(200)
        assert len(shop.effects) == 12
        assert RESTARTED not in server.output


async def test_the_owner_restarts_on_a_full_disk_and_prunes_their_way_out(shell, disk):
    def has_secret():
        return any(b"Zugzwang" in each.read_bytes() for each in (disk / "data").iterdir())

    async with serving(shell, disk) as (server, mesh):
        waiting, kept = await mesh.start("shop.ask"), []
        saved = await mesh.send("MemoryService/SaveMemory", SaveMemoryRequest(content="Zugzwang"))

        async def start_until_refused():
            while True:
                kept.append(await mesh.start("shop.keep", "x" * MIB))
                await result_of(kept[-1])

        with pytest.raises(hw.ResourceExhausted, match="disk is too full for"):
            await start_until_refused()
        assert len(kept) > 20
        server.signal(signal.SIGTERM)
        assert await server.status() == 0
    disk.fill()
    assert disk.free_bytes == 0

    async with serving(shell, disk) as (server, mesh):
        disk.fill()
        await server.becomes(503)
        with pytest.raises(hw.ResourceExhausted, match="disk is full"):
            await mesh.send("FileService/UploadFile", UploadFileRequest(name="a", data=b"a"))
        assert await result_of(mesh.task(kept[0].id)) == MIB
        await mesh.task(waiting.id).cancel()
        assert has_secret()
        await mesh.send("MemoryService/ForgetMemory", ForgetMemoryRequest(id=saved.memory.id))
        await until(lambda: not has_secret())
        pruned = await shell.hailwire("tasks", "prune", "--older-than", "0s")

        assert pruned == f"Deleted {len(kept) + 1} task(s).\n"
        await server.becomes(200)

        async def start_once_it_fits():  # The space comes back in pieces.
            with contextlib.suppress(hw.ResourceExhausted):
                return await mesh.start("shop.keep", "x" * MIB)

        assert await result_of(await until(start_once_it_fits)) == MIB
        assert RESTARTED not in server.output


async def test_with_no_reserve_left_a_commit_waits_for_space_and_claims_are_kept(shell, disk):
    def take_every_byte():
        is_wal_empty = not (disk / "data/hailwire.db-wal").stat().st_size
        disk.fill()
        (disk / "data/hailwire.db-reserve").unlink(missing_ok=True)
        return is_wal_empty and not disk.free_bytes

    async with serving(shell, disk) as (server, mesh):
        running, asking = await mesh.start("shop.step", "1"), await mesh.start("shop.ask")
        await prompt_of(asking)
        await until(lambda: server.shop.effects)
        await until(take_every_byte)
        cancelling = asyncio.create_task(asking.cancel())
        await server.says("database or disk is full", times=2)
        assert not cancelling.done()
        server.shop.may_end.set()
        disk.empty()

        await cancelling
        assert await result_of(running) == 1
        assert (await asking.get()).state == TASK_STATE_CANCELED
        await server.becomes(200)
        assert RESTARTED not in server.output


async def test_forgetting_needs_no_room_for_a_copy_of_the_database(shell, disk):
    async with serving(shell, disk) as (_, mesh):
        saved = await mesh.call("save_memory", content="My locker is Zugzwang")
        await mesh.upload(b"x" * 20 * MIB)
        files = [disk / "data/hailwire.db", disk / "data/hailwire.db-wal"]
        assert any(b"Zugzwang" in each.read_bytes() for each in files)
        disk.fill()

        await mesh.call("forget_memory", id=saved["memory"]["id"])

        await until(lambda: not any(b"Zugzwang" in each.read_bytes() for each in files))
