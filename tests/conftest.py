import os

import pytest

from tests.support.commands import Shell
from tests.support.installation import Installation
from tests.support.postgres import running_postgres


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database()
    return None


@pytest.fixture
async def unstarted(tmp_path, database):
    async with Installation(tmp_path / "data", database=database) as installation:
        yield installation


@pytest.fixture
async def hailwire(unstarted):
    return await unstarted.start()


@pytest.fixture
async def mesh(hailwire):
    return await hailwire.connect()


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        yield shell
