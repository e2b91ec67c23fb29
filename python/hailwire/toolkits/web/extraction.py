"""Extracts each page in a process of its own, since a thread on a hostile page cannot be ended."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from hailwire.rpc.errors import ResourceExhausted

AT_ONCE = 2
PROGRAM = Path(__file__).with_name("to_markdown.py")
PASSED_VARIABLES = ("APPDATA", "HOME", "LD_LIBRARY_PATH", "PYTHONPATH", "SYSTEMROOT")


class Extractor:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._seats = asyncio.Semaphore(AT_ONCE)

    async def markdown(self, page: bytes, charset: str, url: str) -> str:
        async with self._seats:
            process = subprocess.Popen(  # noqa: ASYNC220 (uvloop's own would fork the server)
                [sys.executable, "-P", PROGRAM, charset, str(self._seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={name: os.environ[name] for name in PASSED_VARIABLES if name in os.environ},
            )
            try:
                async with asyncio.timeout(self._seconds):
                    text, _ = await asyncio.to_thread(
                        process.communicate, f"{url}\n".encode() + page
                    )
            except TimeoutError:
                raise ResourceExhausted(f"the page took over {self._seconds:g} s to read") from None
            finally:
                process.kill()
        if process.returncode:
            raise ResourceExhausted("the page is too intricate to read")
        return text.decode(errors="replace")
