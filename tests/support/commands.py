"""The `hailwire` command in real processes."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.programs import ROOT, until

HAILWIRE = [sys.executable, "-m", "hailwire"]
EXAMPLES = ROOT / "examples"


class Background:
    def __init__(self, command, folder, env):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            env=env,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    async def says(self, text, times=1, seconds=60):
        def said():
            ended = self.process.poll() is not None
            found = self.output.count(text) >= times
            assert found or not ended, self.output
            return found

        await until(said, seconds)
        return self

    def signal(self, number):
        self.process.send_signal(number)

    async def status(self):
        return await asyncio.to_thread(self.process.wait, 60)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Shell(ExitStack):
    """Runs commands in one folder, and ends those still running when it closes."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("HAILWIRE_")}
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"

    def start(self, *command):
        background = Background([*map(str, command)], self.folder, self.env)
        self.callback(background.kill)
        return background

    async def serve(self, *arguments):
        ports = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        server = await self.start(*HAILWIRE, "serve", *ports, *arguments).says("Ctrl-C stops")
        server.grpc, server.http = re.findall(r"(?:gRPC|HTTP) +\w+://(\S+)", server.output)
        return server

    async def run_agents(self, *arguments):
        return await self.start(*HAILWIRE, "run", *arguments).says("Ctrl-C stops")

    async def run(self, *command, stdin=""):
        options = {"cwd": self.folder, "env": self.env, "capture_output": True, "text": True}
        return await asyncio.to_thread(subprocess.run, [*map(str, command)], input=stdin, **options)

    async def output(self, *command, stdin=""):
        result = await self.run(*command, stdin=stdin)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    async def hailwire(self, *arguments, stdin=""):
        return await self.output(*HAILWIRE, *arguments, stdin=stdin)

    async def failure(self, *arguments):
        """The one line that a failing command prints."""
        result = await self.run(*HAILWIRE, *arguments)
        assert result.returncode != 0, result.stdout
        assert len(result.stderr.splitlines()) == 1, result.stderr
        return result.stderr
