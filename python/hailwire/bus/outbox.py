"""Gathers envelopes into frames. What is ready in one loop turn leaves together, with no timer."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from hailwire.v1.envelope_pb2 import ENVELOPE_KIND_CALL, Envelope

FRAME_BYTES = 256 * 1024
# With a burst split in a few frames, the receiver works on one while the sender fills the next.
FRAME_ENVELOPES = 32
BACKLOG_FRAMES = 4
FULL_BYTES = 8 * 1024 * 1024
ENVELOPE_BYTES = 64


class Outbox:
    def __init__(self, frame_type: Callable[[], Any]) -> None:
        self._frame_type = frame_type
        self._frames: deque[Any] = deque()
        self._frame_sizes: deque[int] = deque()
        self._count = 0
        self.size_bytes = 0
        self._closed = False
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()
        self._turn = asyncio.Lock()

    def add(self, payload_bytes: int) -> Envelope:
        """A blank envelope in the next frame. Fill it in before the next await."""
        size, sizes = payload_bytes + ENVELOPE_BYTES, self._frame_sizes
        if sizes and sizes[-1] + size <= FRAME_BYTES and self._count < FRAME_ENVELOPES:
            sizes[-1] += size
            self._count += 1
        else:
            sizes.append(size)
            self._count = 1
            self._frames.append(self._frame_type())
            self._filled.set()
        self.size_bytes += size
        envelope: Envelope = self._frames[-1].envelopes.add()
        return envelope

    async def room(self) -> None:
        """Waits, in order of arrival, until the outbox is no longer full."""
        async with self._turn:
            while self.size_bytes > FULL_BYTES and not self._closed:
                self._emptied.clear()
                await self._emptied.wait()

    async def pump(self, write: Callable[[Any], Awaitable[None]]) -> None:
        """Writes frames until the outbox is closed and empty."""
        while self._frames or not self._closed:
            if self._frames:
                await write(self._next_frame())
            else:
                self._filled.clear()
                await self._filled.wait()

    def _next_frame(self) -> Any:
        """Each frame costs both sides a few loop turns, so a backlog leaves in large ones."""
        frames, sizes = self._frames, self._frame_sizes
        frame, size = frames.popleft(), sizes.popleft()
        if len(frames) >= BACKLOG_FRAMES:
            while frames and size + sizes[0] <= FRAME_BYTES:
                frame.MergeFrom(frames.popleft())
                size += sizes.popleft()
        self.size_bytes -= size
        self._emptied.set()
        return frame

    def close(self) -> set[int]:
        """Withdraws the calls that have not left, and gives their ids. Replies still go."""
        self._closed = True
        self._filled.set()
        self._emptied.set()
        withdrawn = set()
        for frame in self._frames:
            for envelope in frame.envelopes:
                if envelope.kind == ENVELOPE_KIND_CALL:
                    withdrawn.add(envelope.call_id)
                    envelope.Clear()
        return withdrawn
