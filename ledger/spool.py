"""Entries that the store could not take, kept on disk until it returns."""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Final

from msgspec import DecodeError, json

from ledger.records import Opening, Outcome, Record, encode
from ledger.tasks import Task

log = logging.getLogger("threebooks")

#: Entries kept in memory while the disk cannot take them either. Past this, new calls stop.
IN_MEMORY_MAX: Final = 100_000
_PAGE: Final = 256


class Waiting(Record, frozen=True):
    """All that it takes to book a call, whatever the store turns out to have of it."""

    opening: Opening
    outcome: Outcome | None = None
    #: Its task and parents, to be made if the store lacks them.
    tasks: tuple[Task, ...] = ()
    lease: int | None = None
    format: int = 1

    @property
    def name(self) -> str:
        # Sorts in the order of booking: by call, then by the time of the outcome.
        return f"{self.opening.id}-{self.outcome.at if self.outcome else 0:020d}.json"


_decode = json.Decoder(Waiting).decode


class Spool:
    """One file for each entry, so that any process can book it, and twice does no harm."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._in_memory: dict[str, Waiting] = {}

    @property
    def full(self) -> bool:
        return len(self._in_memory) >= IN_MEMORY_MAX

    @property
    def in_memory(self) -> list[Waiting]:
        return list(self._in_memory.values())

    async def add(self, waiting: Waiting) -> bool:
        """Keep an entry, and say whether it is safe on disk."""
        try:
            await asyncio.to_thread(self._write, waiting)
        except OSError as error:
            if not self._in_memory:
                log.error(
                    "Cannot write to %s (%s): receipts wait in memory", self._directory, error
                )
            self._in_memory[waiting.name] = waiting
            return False
        return True

    async def page(self) -> list[Waiting]:
        """The oldest entries."""
        return [*await asyncio.to_thread(self._read_page), *self.in_memory[:_PAGE]]

    def remove(self, waiting: Waiting) -> None:
        if self._in_memory.pop(waiting.name, None) is None:
            (self._directory / waiting.name).unlink(missing_ok=True)

    def count(self) -> int:
        return len(self._in_memory) + len(self._names())

    def _write(self, waiting: Waiting) -> None:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self._directory / waiting.name
        partial = path.with_suffix(".partial")
        try:
            with open(partial, "wb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.write(encode(waiting))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            self._sync_directory()
        finally:
            partial.unlink(missing_ok=True)

    def _sync_directory(self) -> None:
        """Without this, a power cut can lose the file's name. Not every system allows it."""
        with suppress(OSError):
            descriptor = os.open(self._directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _names(self) -> list[str]:
        try:
            return [name for name in os.listdir(self._directory) if name.endswith(".json")]
        except OSError:
            return []

    def _read_page(self) -> list[Waiting]:
        found = []
        for name in sorted(self._names())[:_PAGE]:
            path = self._directory / name
            try:
                found.append(_decode(path.read_bytes()))
            except FileNotFoundError:
                continue  # Another process has booked it.
            except DecodeError as error:
                log.error("Setting %s aside, as it cannot be read: %s", path, error)
                path.replace(path.with_suffix(".unreadable"))
        return found
