"""The stdio transport. The library's would read a line of any length, and outlive a SIGKILL."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from mcp.client.stdio import StdioServerParameters, get_default_environment, stdio_client
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCError, JSONRPCResponse, jsonrpc_message_adapter
from pydantic_core import from_json

from hailwire.rpc.chores import Chores
from hailwire.toolkits.mcp.entries import Entry
from hailwire.toolkits.mcp.shortcut import Shortcut

KEEPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")))
MAX_MESSAGE_BYTES = 32 * 2**20
UNASKED_BURST = 20
PAUSE_SECONDS = 0.01

log = logging.getLogger(__name__)


def stdio_transport(entry: Entry, on_loss: Callable[[str], None], shortcut: Shortcut) -> Any:
    if sys.platform == "win32":  # There the library uses a job object, which dies with us.
        fields = entry.model_dump(include={"command", "args", "env", "cwd"})
        return stdio_client(StdioServerParameters(**fields))
    return _kept(entry, on_loss, shortcut)


@asynccontextmanager
async def _kept(
    entry: Entry, on_loss: Callable[[str], None], shortcut: Shortcut
) -> AsyncIterator[Any]:
    if not await asyncio.to_thread(Path(entry.cwd).is_dir):
        raise OSError(f"cwd: there is no folder {entry.cwd}")
    theirs, lifeline = os.pipe()
    with os.fdopen(lifeline, "wb") as holding:
        try:
            process = await asyncio.create_subprocess_exec(
                *(*KEEPER, str(theirs), entry.command, *entry.args),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env=get_default_environment() | entry.env,
                cwd=entry.cwd,
                pass_fds=[theirs],
                start_new_session=True,
                limit=MAX_MESSAGE_BYTES,
            )
        finally:
            os.close(theirs)
        pipes = _Pipes(process, on_loss, shortcut)
        try:
            yield pipes, pipes
        finally:
            pipes.stdin.close()
            holding.close()
            with anyio.move_on_after(5, shield=True):
                await pipes.finish()


class _Pipes:
    """Both of the streams that a session wants, with no task between it and the pipes."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        on_loss: Callable[[str], None],
        shortcut: Shortcut,
    ) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self.stdin, self._stdout, self._process = process.stdin, process.stdout, process
        self._on_loss = on_loss
        self._shortcut, shortcut.write = shortcut, self._write
        self._unasked = 0
        self._last_words = b""
        self._chores = Chores()
        self._chores.start(self._read_errors(process.stderr))

    async def send(self, item: SessionMessage) -> None:
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
        try:
            self.stdin.write(line.encode() + b"\n")
            await self.stdin.drain()
        except (OSError, RuntimeError):
            await self._report_exit()
            raise anyio.BrokenResourceError from None

    async def receive(self) -> SessionMessage:
        while line := await self._read_line():
            try:
                if self._shortcut.settle(parsed := from_json(line)):
                    continue
                message = jsonrpc_message_adapter.validate_python(parsed, by_name=False)
            except ValueError:  # Many servers print banners.
                message = None
            if not isinstance(message, JSONRPCResponse | JSONRPCError):
                self._unasked += 1
                if self._unasked % UNASKED_BURST == 0:  # A flood then fills only its own pipe.
                    await asyncio.sleep(PAUSE_SECONDS)
            if message is not None:
                return SessionMessage(message)
        raise anyio.EndOfStream

    async def finish(self) -> None:
        try:
            while await self._stdout.read(2**20):  # A full pipe would keep it from exiting.
                pass
            await self._process.wait()
        finally:
            await self._chores.cancel()

    def _write(self, line: bytes) -> None:
        if self.stdin.transport.get_write_buffer_size() > 2 * MAX_MESSAGE_BYTES:
            self._on_loss("it has stopped reading")
        elif not self.stdin.is_closing():  # Otherwise the end of its output reports the loss.
            self.stdin.write(line)

    async def _read_line(self) -> str:
        try:
            line = await self._stdout.readline()
        except ValueError:
            self._on_loss(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB")
            return ""
        if not line:
            await self._report_exit()
        return line.decode(errors="replace")

    async def _report_exit(self) -> None:
        await self._chores.wait(1)
        said = " ".join(self._last_words.decode(errors="replace").split())
        self._on_loss(f"it exited: {said}" if said else "it exited")

    async def _read_errors(self, stderr: asyncio.StreamReader) -> None:
        with suppress(OSError):
            while chunk := await stderr.read(2**16):
                log.debug("process %d says %.2000r", self._process.pid, chunk)
                self._last_words = (self._last_words + chunk)[-400:]
                await asyncio.sleep(PAUSE_SECONDS)

    def __aiter__(self) -> "_Pipes":
        return self

    async def __anext__(self) -> SessionMessage:
        try:
            return await self.receive()
        except anyio.EndOfStream:
            raise StopAsyncIteration from None

    async def aclose(self) -> None:
        """The transport closes the pipes."""

    async def __aenter__(self) -> "_Pipes":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
