"""Zeroes the unused space in an SQLite file's pages, in place, while the database is in use.

`secure_delete` zeroes a deleted row and a freed page. But when SQLite rebalances a b-tree, it
leaves old copies of the rows that it moved in the gap between a page's cell pointers and its
cells. No SQL short of VACUUM reaches that gap, so this module writes to the file. That is safe:

- It writes only while it holds a read transaction that began on an empty WAL. Such a reader gets
  every page from the file, so SQLite lets no checkpoint of any process change the file. A page
  therefore cannot change between being read here and being written.
- It writes only the gap, which the file format gives no meaning. A concurrent reader, or recovery
  after a crash, finds the same database whether all, some or none of the zeros have arrived.
- Its descriptor outlives SQLite's connections, since closing it would drop their POSIX locks.

See https://www.sqlite.org/fileformat2.html for the layouts.
"""

import os
import struct
import threading
import time
from collections import OrderedDict
from io import FileIO
from pathlib import Path

from sqlalchemy import Connection, Engine

from hailwire.store.disk import empty_wal
from hailwire.store.sql import execute_directly

BLOCK_PAGES = 64
READER_WAIT_MILLISECONDS = 250

# By a b-tree page's first byte. Overflow and freelist pages start with a page number instead,
# whose first byte is 0 or 1 in a file of under MAX_PAGES.
HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
MAX_PAGES = 2**25
LOCK_BYTE_OFFSET = 2**30
WAL_HEADER_BYTES, FRAME_HEADER_BYTES = 32, 24


class Sweep:
    """One pass over the file. SQLite moves whole pages too, so one written meanwhile is redone."""

    def __init__(self, engine: Engine, file: FileIO) -> None:
        self._engine = engine
        self._file = file
        self._wal = Path()
        self._lock = threading.Lock()  # The snapshot must not end while a thread writes.
        self._snapshot: Connection | None = None
        self._is_frozen = self._is_closed = False
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._page_bytes = self._map_period = 0

    @property
    def is_done(self) -> bool:
        """But for what has been written since `freeze`."""
        return self._is_frozen and not self._blocks

    def freeze(self, writing: Connection) -> bool:
        """Between writes, empties the WAL and holds the file still, unless a reader blocks it."""
        with self._lock:
            self._is_frozen = False
            if self._is_closed:
                return False
            if self._snapshot:
                self._note_written_pages()  # The snapshot has kept them all in the WAL.
                execute_directly(self._snapshot, "ROLLBACK")
            is_empty = empty_wal(writing, READER_WAIT_MILLISECONDS)
            if not self._snapshot:
                if not is_empty:
                    return False
                self._snapshot = self._engine.connect()
            execute_directly(self._snapshot, "BEGIN")
            execute_directly(self._snapshot, "SELECT count(*) FROM sqlite_master").fetchall()
            if not self._page_bytes:
                self._begin(self._snapshot)
            # Checked now, since another process may have written before the snapshot began.
            self._is_frozen = is_empty and self._wal.stat().st_size == 0
            return self._is_frozen

    def zero(self, seconds: float) -> None:
        with self._lock:
            deadline = time.monotonic() + seconds
            self._read_header()
            while self._is_frozen and self._blocks:
                self._zero_block(self._blocks.popitem(last=False)[0])
                if time.monotonic() > deadline:
                    break
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._lock:
            self._is_frozen, self._is_closed = False, True
            if self._snapshot:
                self._snapshot.invalidate()
                self._snapshot.close()

    def _begin(self, snapshot: Connection) -> None:
        def ask(pragma: str) -> int:
            return int(execute_directly(snapshot, f"PRAGMA {pragma}").fetchall()[0][0])

        self._wal, self._page_bytes = Path(f"{self._file.name}-wal"), ask("page_size")
        self._blocks = OrderedDict.fromkeys(range(ask("page_count") // BLOCK_PAGES + 1))

    def _read_header(self) -> None:
        """At each turn, since a VACUUM in between can change where the pointer maps are."""
        self._file.seek(0)
        reserved_bytes, has_maps = struct.unpack(">20xB31xI", self._file.read(56))
        self._map_period = (self._page_bytes - reserved_bytes) // 5 + 1 if has_maps else 0

    def _note_written_pages(self) -> None:
        frame_bytes = FRAME_HEADER_BYTES + self._page_bytes
        with self._wal.open("rb") as wal:
            wal.seek(WAL_HEADER_BYTES)
            while frames := wal.read(frame_bytes * 1024):
                for start in range(0, len(frames), frame_bytes):
                    number = int.from_bytes(frames[start : start + 4])
                    self._blocks[max(number - 1, 0) // BLOCK_PAGES] = None

    def _zero_block(self, block: int) -> None:
        size, file = self._page_bytes, self._file
        if os.fstat(file.fileno()).st_size >= MAX_PAGES * size:
            raise OSError(f"a file of {MAX_PAGES} pages or more cannot be scrubbed in place")
        first, end = block * BLOCK_PAGES, (block + 1) * BLOCK_PAGES
        if first * size == LOCK_BYTE_OFFSET:  # That page is empty, and Windows refuses to read it.
            first += 1
        file.seek(first * size)
        data = file.read((end - first) * size)
        for start in range(0, len(data) - size + 1, size):
            header_bytes = HEADER_BYTES.get(data[start])
            if not header_bytes or self._is_pointer_map(first + start // size + 1):
                continue
            cell_count, cells_start = struct.unpack_from(">HH", data, start + 3)
            gap_start, gap_end = header_bytes + 2 * cell_count, cells_start or 65536
            if gap_start < gap_end <= size:
                zeros = bytes(gap_end - gap_start)
                if not data.startswith(zeros, start + gap_start):
                    file.seek(first * size + start + gap_start)
                    if file.write(zeros) != len(zeros):
                        raise OSError("a write was cut short")

    def _is_pointer_map(self, number: int) -> bool:
        """With `auto_vacuum` these pages come at fixed places, and can start as a b-tree's do."""
        if not self._map_period:
            return False
        place = (number - 2) // self._map_period * self._map_period + 2
        return number == place + (place == LOCK_BYTE_OFFSET // self._page_bytes + 1)
