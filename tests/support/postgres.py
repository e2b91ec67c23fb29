"""A PostgreSQL server in a temporary folder."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager

import psycopg

from tests.support.programs import free_port, program


class Postgres:
    def __init__(self, port):
        self._url = f"postgresql://test@127.0.0.1:{port}"
        self._names = map("test{}".format, itertools.count())

    def new_database(self):
        name = next(self._names)
        with psycopg.connect(f"{self._url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self._url}/{name}"


@contextmanager
def running_postgres():
    initdb, pg_ctl, port = program("initdb"), program("pg_ctl"), free_port()
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(*command):
            subprocess.run([*command, "-D", "data"], cwd=folder, user=user, check=True)

        run(initdb, "--username=test", "--auth=trust", "--encoding=UTF8", "--no-sync")
        options = f"-p {port} -h 127.0.0.1 -k {folder} -c fsync=off"
        run(pg_ctl, "start", "--wait", "--log=log", "-o", options)
        try:
            yield Postgres(port)
        finally:
            run(pg_ctl, "stop", "--mode=immediate")
