"""The outside world: an append-only file that effects write and Hailwire never sees."""

import os
from collections import defaultdict
from pathlib import Path

FILE_NAME = "ledger"


def record(effect: str, witness: str) -> None:
    """`witness` is the process of an unsafe effect, or the key of an idempotent one."""
    file = os.open(FILE_NAME, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(file, f"{effect} {witness}\n".encode())  # One write, so a kill cannot tear it.
    finally:
        os.close(file)


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._path.touch()
        self._offset = 0
        self._witnesses: defaultdict[str, list[str]] = defaultdict(list)

    def witnesses(self, effect: str) -> list[str]:
        """One for each time that it has happened."""
        return self.read().get(effect, [])

    def read(self) -> dict[str, list[str]]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                effect, _, witness = line.decode().rstrip().partition(" ")
                self._witnesses[effect].append(witness)
        return self._witnesses
