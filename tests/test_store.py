import asyncio

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

import hailwire.server.server  # noqa: F401 (declares every table)
from hailwire import SetupError, Unavailable
from hailwire.services.registry.records import agents
from hailwire.services.tasks.storage.records import CITATIONS, INBOX, JOURNAL, LABELS
from hailwire.store.engine import open_engine
from hailwire.store.inserts import MAX_JOINT_BYTES
from hailwire.store.migrate import VERSION_TABLE
from hailwire.store.schema import metadata
from hailwire.store.sql import execute_directly
from hailwire.store.statements import Among
from hailwire.store.store import open_store


@pytest.fixture
def engine(database, tmp_path):
    yield (engine := open_engine(database, tmp_path))
    engine.dispose()


def add(connection, *names):
    for name in names:
        connection.execute(sa.insert(agents).values(id=name, name=name, card=b"", spaces="*"))


def names(connection):
    return sorted(connection.scalars(sa.select(agents.c.name)))


async def test_one_bad_write_is_undone_whole_and_fails_no_neighbour(engine):
    async with open_store(engine) as store:
        writes = [store.write(add, "a"), store.write(add, "b", "a"), store.write(add, "c")]
        first, second, third = await asyncio.gather(*writes, return_exceptions=True)

        assert (first, type(second), third) == (None, sa.exc.IntegrityError, None)
        assert await store.read(names) == ["a", "c"]


def rows_of(connection, insert):
    return sorted(map(tuple, connection.execute(sa.select(insert.table))))


@pytest.mark.parametrize("size", [0, 256, MAX_JOINT_BYTES + 256])
async def test_inserts_keep_every_value_and_are_atomic(engine, size):
    entry = ("\"é\\u0000'😀\n", 2**63 - 1, -1, bytes(range(256)) * (size // 256))
    async with open_store(engine) as store:
        await store.upsert_without_lock({CITATIONS: [("null", "")] * 2, JOURNAL: [entry]})
        repeat = {CITATIONS: [("undone", "")], JOURNAL: [entry]}
        with pytest.raises(sa.exc.IntegrityError):
            await store.upsert_without_lock(repeat)
        with pytest.raises(sa.exc.IntegrityError):  # Transactions still roll back afterwards.
            await store.write(add, "a", "a")
        shared = store.upsert_without_lock(repeat), store.write(add, "b")
        failed, _ = await asyncio.gather(*shared, return_exceptions=True)

        assert isinstance(failed, sa.exc.IntegrityError)
        assert await store.read(rows_of, JOURNAL) == [entry]
        assert await store.read(rows_of, CITATIONS) == [("null", "")]
        assert await store.read(names) == ["b"]


async def test_an_insert_changes_only_the_named_columns_of_a_row_that_exists(engine):
    async with open_store(engine) as store:
        await store.upsert_without_lock({LABELS: [(*"tnvsahc", 1, 1)], INBOX: [("t", 1, "s", 3)]})
        await store.upsert_without_lock({LABELS: [(*"tnVSAHC", 2, 2)], INBOX: []})

        assert await store.read(rows_of, LABELS) == [(*"tnvsahc", 2, 2)]
        assert await store.read(rows_of, INBOX) == [("t", 1, "s", 3)]


async def test_a_write_that_is_not_urgent_shares_the_next_commit_or_gets_its_own(engine):
    async with open_store(engine) as store:
        await store.write_in("default", add, "a", is_urgent=False)
        before = store.batch_number
        store.write_in("default", add, "b", is_urgent=False)
        await asyncio.sleep(0)

        assert store.batch_number == before
        assert await store.write(names) == ["a", "b"]


async def test_migrations_build_the_declared_tables(engine):
    def differences(connection):
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        return compare_metadata(context, metadata)

    async with open_store(engine) as store:
        assert await store.read(differences) == []


async def test_a_newer_database_is_refused(engine):
    async with open_store(engine) as store:
        bump = sa.text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
        await store.write(lambda connection: connection.execute(bump))

    with pytest.raises(SetupError, match="written by a newer Hailwire"):
        async with open_store(engine):
            pass


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
async def test_a_read_that_is_cut_off_logs_one_line(engine, caplog):
    async with open_store(engine) as store:
        with pytest.raises(Unavailable):
            await store.read(execute_directly, "SELECT pg_terminate_backend(pg_backend_pid())")

        assert await store.read(names) == []
    assert [(each.name, each.exc_info) for each in caplog.records] == [
        ("hailwire.store.faults", None)
    ]


@pytest.mark.slow
async def test_servers_see_each_others_writes_whatever_isolation_is_the_default(postgres, tmp_path):
    strict = "?options=-c%20default_transaction_isolation%3Dserializable"
    engine = open_engine(postgres.new_database() + strict, tmp_path)

    def add_next(connection):
        add(connection, str(len(names(connection))))
        connection.exec_driver_sql("SELECT pg_sleep(0.1)")

    async with open_store(engine, True) as one, open_store(engine, True) as other:
        await asyncio.gather(one.write(add_next), other.write(add_next))

        assert await one.read(names) == ["0", "1"]
    engine.dispose()


def test_a_timeout_in_the_url_wins(postgres, tmp_path):
    url = sa.make_url(postgres.new_database()).update_query_dict({"connect_timeout": "33"})
    engine = open_engine(url.render_as_string(hide_password=False), tmp_path)
    with engine.connect() as connection:
        given = connection.connection.driver_connection.info.get_parameters()
    engine.dispose()

    assert (given["connect_timeout"], given["keepalives_idle"]) == ("33", "10")


async def test_other_users_cannot_read_a_database_in_an_open_folder(tmp_path):
    tmp_path.chmod(0o755)
    engine = open_engine(None, tmp_path)

    async with open_store(engine):
        modes = {each.name: each.stat().st_mode & 0o777 for each in tmp_path.iterdir()}
    engine.dispose()

    assert "hailwire.db-wal" in modes
    assert set(modes.values()) == {0o600}


async def test_sqlite_looks_up_a_list_of_keys_by_the_index(tmp_path):
    engine = open_engine("", tmp_path)
    query = sa.select(agents.c.name).where(Among(agents.c.id), agents.c.spaces == "*")

    def plan(connection):
        explain = f"EXPLAIN QUERY PLAN {query.compile(connection)}"
        return execute_directly(connection, explain, ("[]", "*")).fetchall()[0][-1]

    async with open_store(engine) as store:
        assert (await store.read(plan)).startswith("SEARCH agents")
    engine.dispose()
