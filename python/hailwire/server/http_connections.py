"""Bounds HTTP connections in time, number and header size, which uvicorn does not."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

MAX_HEAD_BYTES = 64 * 1024
HEAD_SECONDS = 10.0
BODY_SECONDS = 30.0
# A body's deadline moves on by a second for each so many bytes that arrive.
BODY_BYTES_PER_SECOND = 8 * 1024
UNREAD_SECONDS = 60.0


@dataclass
class Connections:
    limit: int
    open: set["BoundedConnection"] = field(default_factory=set)
    waiting: OrderedDict["BoundedConnection", None] = field(default_factory=OrderedDict)
    """Those with no whole request to answer, the longest silent first."""


class BoundedConnection(HttpToolsProtocol):
    def __init__(self, all_connections: Connections, **options: Any) -> None:
        super().__init__(**options)
        self.access_log = False  # Whatever handlers its logger has: a signal URL is a secret.
        self._all = all_connections
        self._head_bytes = 0
        """Since the last head or piece of a body, so that trailers count too."""
        self._is_in_body = False
        self._due = 0.0
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self._all.open) >= self._all.limit:
            if not self._all.waiting:
                self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, "too many connections are open")
                return
            # Otherwise silent connections could keep everyone else out.
            next(iter(self._all.waiting)).drop()
        self._all.open.add(self)
        self._await_more()

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()
        super().connection_lost(exc)

    def drop(self) -> None:
        self._release()
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        while data and self in self._all.open and not self.transport.is_closing():
            if not (room := MAX_HEAD_BYTES - self._head_bytes):
                status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
                self._refuse(status, "the request line and headers are over 64 KiB")
                return
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
        if (self._is_in_body or not self._is_answering) and self in self._all.open:
            self._await_more()

    def handle_websocket_upgrade(self) -> None:
        """Its key is checked at once. It then has the limits of an Exchange stream over gRPC."""
        self._release()
        super().handle_websocket_upgrade()

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        self._head_bytes, self._is_in_body = 0, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._read_timer and self._is_answering:  # The rest of a refused body earns no time.
            earned = self._due + len(body) / BODY_BYTES_PER_SECOND
            self._due = min(earned, time.monotonic() + BODY_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._stop_waiting()
        self._head_bytes, self._is_in_body = 0, False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not (self._is_answering or self._write_timer) and self in self._all.open:
            self._all.waiting[self] = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reader(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()
            self._write_timer = None

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _await_more(self) -> None:
        self._all.waiting[self] = None
        self._all.waiting.move_to_end(self)
        if not self._read_timer:
            seconds = BODY_SECONDS if self._is_in_body else HEAD_SECONDS
            self._due = time.monotonic() + seconds
            self._read_timer = self.loop.call_later(seconds, self._check_sender)

    def _stop_waiting(self) -> None:
        self._all.waiting.pop(self, None)
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _check_sender(self) -> None:
        now = time.monotonic()
        if self.flow.read_paused:  # The delay is ours.
            self._due = now + BODY_SECONDS
        if now < self._due:
            self._read_timer = self.loop.call_later(self._due - now, self._check_sender)
        elif self._head_bytes or self._is_in_body:
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, "the request took too long to arrive")
        else:
            self.drop()

    def _check_reader(self, earlier_bytes: int | None) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes == earlier_bytes:
            self.drop()
        else:
            self._write_timer = self.loop.call_later(
                UNREAD_SECONDS, self._check_reader, unsent_bytes
            )

    def _refuse(self, status: HTTPStatus, cause: str) -> None:
        has_begun = self.cycle is not None and self.cycle.response_started
        is_answered = has_begun and (self._is_in_body or self._is_answering)
        if not (is_answered or self.transport.is_closing()):
            self.transport.write(
                f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: text/plain\r\n"
                f"content-length: {len(cause) + 1}\r\nconnection: close\r\n\r\n{cause}\n".encode()
            )
        self._stop_waiting()
        self.transport.close()

    def _release(self) -> None:
        self._stop_waiting()
        self._all.open.discard(self)
        if self._write_timer:
            self._write_timer.cancel()


class WebSocketConnection(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        super().shutdown()
        # uvicorn has refused a pending handshake, but would let the endpoint answer it again
        # until the socket has closed.
        self.handshake_complete = self.disconnected = True
