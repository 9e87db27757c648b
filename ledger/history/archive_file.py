"""An archive: an ordinary SQLite ledger, to which adding the same thing twice adds it once.

Each visit opens the file in a thread and closes it again. So no sync to disk stalls a call, and
between visits the file is whole, with no log beside it.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Final, NamedTuple, TypeVar

from msgspec import json

from ledger import changes, layout
from ledger.errors import BadRequest
from ledger.events import Event
from ledger.history import footprints
from ledger.paging import read_calls
from ledger.records import Call, encode
from ledger.stores import open_sqlite_file
from ledger.stores.base import Change, Put, Span, Store
from ledger.tasks import Task, TaskWrite, decode_task

#: Tells an archive from a live ledger, and from a file of the same name on another machine.
IDENTITY: Final = f"{layout.ARCHIVED}identity"

Result = TypeVar("Result")


class Parcel(NamedTuple):
    """What goes into an archive together."""

    calls: Sequence[Call]
    events: Sequence[Event]
    #: The tasks of those, and their parents.
    tasks: Sequence[Task]


async def prepare(path: Path) -> str:
    """Make the archive if need be, and give its identity."""

    async def identify(archive: Store) -> str:
        while not (found := await _identity(archive)):
            if await archive.scan_docs(Span(limit=1)) and not await _identity(archive):
                raise BadRequest(f"{path} is a live ledger, not an archive.", "to")
            await archive.apply(Change(puts=[Put(IDENTITY, 0, encode(secrets.token_hex(8)))]))
        return found

    return await _visit(path, identify)


async def identity_of(path: Path) -> str | None:
    return await _visit(path, _identity, read_only=True) if path.is_file() else None


async def find(path: Path, call_id: str) -> Call | None:
    found = await _visit(path, lambda archive: read_calls(archive, [call_id]), read_only=True)
    return found[0] if found else None


async def add(path: Path, parcel: Parcel) -> None:
    """When this returns, the parcel is on the disk."""

    async def write(archive: Store) -> None:
        # A conflict means that another run has written some of it meanwhile.
        while steps := await _missing(archive, parcel):
            await asyncio.gather(*map(archive.apply, steps))

    await _visit(path, write)


async def _visit(
    path: Path, work: Callable[[Store], Awaitable[Result]], read_only: bool = False
) -> Result:
    async def visit() -> Result:
        archive = open_sqlite_file(path, read_only=read_only)
        try:
            return await work(archive)
        finally:
            await archive.close()

    return await asyncio.to_thread(lambda: asyncio.run(visit()))


async def _identity(archive: Store) -> str | None:
    doc = (await archive.read([IDENTITY]))[0].get(IDENTITY)
    return None if doc is None else json.decode(doc.body, type=str)


async def _missing(archive: Store, parcel: Parcel) -> list[Change]:
    """The changes that the archive lacks, tasks first, so that it adds up after each."""
    keys = [*(task.key for task in parcel.tasks), *(event.put.key for event in parcel.events)]
    docs, _ = await archive.read(keys)
    steps = []
    for task in parcel.tasks:
        doc = docs.get(task.key)
        old = None if doc is None else decode_task(doc.body)
        if old != task:
            put = Put(task.key, 0 if doc is None else doc.revision, encode(task))
            stale = [] if old is None else footprints.of_task(old)
            steps.append(Change(puts=[put], marks=footprints.of_task(task), drop_marks=stale))
    for event in parcel.events:
        if event.put.key not in docs:
            steps.append(Change(puts=[event.put], marks=footprints.of_event(event)))
    known = {call.id: call for call in await read_calls(archive, [c.id for c in parcel.calls])}
    for call in parcel.calls:
        if (before := known.get(call.id)) is None:
            steps.append(changes.entering(call, TaskWrite(), 0))
        elif (count := len(before.outcomes)) < len(call.outcomes):
            # A receipt came for a resolved call after an earlier run had copied it.
            steps.append(changes.following(before, Call(call.opening, call.outcomes[: count + 1])))
    return steps
