"""What is erased leaves an SQLite database's files, and nothing else does."""

import asyncio
import random
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hailwire.store import scrubber, unused_space
from hailwire.store.engine import open_engine
from hailwire.store.scrubber import require_scrub
from hailwire.store.sql import execute_directly
from hailwire.store.store import open_store
from tests.support.programs import until

pytestmark = pytest.mark.slow

SECRET = b"Zugzwang"


@pytest.fixture(params=["NONE"])
def engine(request, tmp_path):
    with closing(sqlite3.connect(tmp_path / "hailwire.db")) as connection:
        connection.executescript(
            f"PRAGMA auto_vacuum={request.param};"
            "CREATE TABLE notes (id INTEGER PRIMARY KEY, body BLOB);"
            "CREATE INDEX by_start ON notes (substr(body, 1, 40));"
        )
    yield (engine := open_engine(None, tmp_path))
    engine.dispose()


def copies_in(folder):
    # Another process reads them: closing a file here would drop SQLite's locks on it.
    return subprocess.check_output(["cat", *folder.glob("hailwire.db*")]).count(SECRET)


def changes(chance, count, secret_share):
    """Rows that come in no order, grow and shrink make SQLite move their neighbours."""
    for _ in range(count):
        word = SECRET if chance.random() < secret_share else b"harmless"
        size = chance.choice([5, 5, 20, 20, 40, 900])
        yield chance.randrange(10_000), chance.randbytes(4) + word * chance.randint(1, size)


def save(connection, rows):
    for row in rows:
        execute_directly(connection, "INSERT OR REPLACE INTO notes VALUES (?, ?)", row)


def erase(connection):
    execute_directly(connection, "DELETE FROM notes WHERE instr(body, ?)", (SECRET,))
    require_scrub(connection)


def ask(connection, statement):
    return execute_directly(connection, statement).fetchall()


async def churned(store, chance):
    """Gives the rows that are to be kept."""
    await store.write(save, rows := list(changes(chance, 30_000, 0.2)))
    return {number: body for number, body in dict(rows).items() if SECRET not in body}


async def assert_holds(store, kept):
    assert await store.read(ask, "PRAGMA integrity_check") == [("ok",)]
    assert dict(await store.read(ask, "SELECT * FROM notes")) == kept


async def scrubbed(store):
    async def is_done():
        return not await store.read(ask, "SELECT * FROM pending_scrub")

    await until(is_done, 60)


@pytest.mark.parametrize("engine", ["NONE", "FULL"], indirect=True)
async def test_moved_rows_leave_no_copy_while_writes_go_on(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(scrubber, "SLICE_SECONDS", 0.002)  # So a small file takes many turns.
    monkeypatch.setattr(unused_space, "BLOCK_PAGES", 4)
    async with open_store(engine) as store:
        kept = await churned(store, chance := random.Random(1))
        await store.write(erase)
        await store.read(ask, "PRAGMA wal_checkpoint(TRUNCATE)")
        assert copies_in(tmp_path) > 10  # All that `secure_delete` can do has been done.

        scrubbing = asyncio.create_task(store.scrub())
        for _ in range(100):
            await store.write(save, rows := list(changes(chance, 20, 0)))
            kept.update(rows)
        await scrubbing
        await scrubbed(store)
        assert copies_in(tmp_path) == 0

        await store.write(save, rows := list(changes(chance, 2000, 0)))
        assert copies_in(tmp_path) == 0
        await assert_holds(store, kept | dict(rows))


async def test_a_page_that_was_cached_before_the_scrub_brings_nothing_back(engine, tmp_path):
    async with open_store(engine) as store:
        await store.write(ask, "PRAGMA cache_size=100000")
        await churned(store, chance := random.Random(2))
        await store.write(erase)
        await store.scrub()
        await scrubbed(store)

        await store.write(save, list(changes(chance, 2000, 0)))

        assert copies_in(tmp_path) == 0


async def test_a_hosted_agents_slow_threads_do_not_delay_the_scrub(engine, tmp_path):
    loop, may_end = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    async with open_store(engine) as store:
        await store.write(save, [(1, SECRET)])
        loop.run_in_executor(None, may_end.wait)
        try:
            await store.write(erase)
            await store.scrub()
            assert copies_in(tmp_path) == 0
        finally:
            may_end.set()


async def test_a_long_read_delays_the_scrub_but_no_write(engine, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(scrubber, "RETRY_SECONDS", 0.1)
    async with open_store(engine) as store:
        kept = await churned(store, random.Random(3))
        with engine.connect() as backup:
            ask(backup, "BEGIN")
            before = ask(backup, "SELECT * FROM notes")
            await store.write(erase)
            await store.scrub()
            await until(lambda: "a backup or another long read" in caplog.text)
            await store.write(save, [(-1, b"meanwhile")])
            assert ask(backup, "SELECT * FROM notes") == before
            ask(backup, "ROLLBACK")

        await scrubbed(store)
        assert copies_in(tmp_path) == 0
        await assert_holds(store, kept | {-1: b"meanwhile"})


KILLED_IN_A_SCRUB = """
import asyncio, os, pathlib, sys
from tests.test_scrubbing import erase, open_engine, open_store, scrubber

async def main():
    scrubber.SLICE_SECONDS = 0
    os.fsync = lambda _: os._exit(9)  # After the first block of pages.
    async with open_store(open_engine(None, pathlib.Path(sys.argv[1]))) as store:
        await store.write(erase)
        await store.scrub()
        await asyncio.Future()

asyncio.run(main())
"""


async def test_the_next_start_finishes_a_scrub_that_a_crash_cut_off(engine, tmp_path, pytestconfig):
    async with open_store(engine) as store:
        kept = await churned(store, random.Random(4))
    engine.dispose()
    command = [sys.executable, "-c", KILLED_IN_A_SCRUB, tmp_path]
    assert await asyncio.to_thread(subprocess.call, command, cwd=pytestconfig.rootpath) == 9
    assert copies_in(tmp_path) > 0

    async with open_store(engine) as store:
        await scrubbed(store)
        assert copies_in(tmp_path) == 0
        await assert_holds(store, kept)


async def test_another_program_cannot_take_the_wal_away_after_a_scrub(engine, tmp_path):
    """The last connection deletes the WAL, and knows that it is the last by the file's locks."""
    async with open_store(engine) as store:
        await store.write(erase)
        await store.scrub()
        await scrubbed(store)
        visit = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); "
        visit += "c.execute('SELECT * FROM notes').fetchall(); c.close()"
        command = [sys.executable, "-c", visit, tmp_path / "hailwire.db"]
        await asyncio.to_thread(subprocess.check_call, command)

        assert (tmp_path / "hailwire.db-wal").exists()


@pytest.mark.parametrize("engine", ["INCREMENTAL"], indirect=True)
async def test_a_pointer_map_is_not_taken_for_a_page_of_rows(engine):
    """Rows in order give the second map a first entry that reads as a b-tree page's header."""
    async with open_store(engine) as store:
        await store.write(save, rows := [(number, b"x" * 3000) for number in range(1300)])
        await store.write(erase)
        await store.scrub()
        await scrubbed(store)

        await assert_holds(store, dict(rows))
