"""Move idle tasks wholly to an archive, once their calls have gone.

A task is first flagged as leaving. Whatever then touches it, even a refused call or a new sub-task,
takes the flag off in the same step, so its revision vouches for all that is read of it afterwards.
It is copied, and dropped only at that revision. A run that dies leaves a flag, which does no harm.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from msgspec.structs import replace

from ledger import layout
from ledger.alerts.outbox import records_of_task
from ledger.events import Event, decode_event
from ledger.history import archive_file, footprints, removal, trails
from ledger.history.archive_file import Parcel
from ledger.history.footprints import CARRIED
from ledger.ids import first_id_at
from ledger.paging import all_marks, all_sums
from ledger.records import encode
from ledger.stores.base import EMPTY_ROW, Change, Posting, Put, Span, Store
from ledger.tasks import Task, decode_task, forgotten_check

PAGE: Final = 100
_INDEXES: Final = (layout.TASK_CALLS, layout.CHILDREN)


class _Idle(NamedTuple):
    revision: int
    task: Task
    active_at: int
    days: tuple[str, ...]
    events: list[Event]


class _Remains(NamedTuple):
    idle: _Idle
    sums: list[str]
    postings: list[Posting]
    alert_docs: list[str]
    alert_marks: list[str]


class Forgetter:
    """Forgets tasks last active before `before`. `path_at` gives the archive for such a time."""

    def __init__(self, store: Store, path_at: Callable[[int], Path], before: int) -> None:
        self._store = store
        self._path_at = path_at
        self._before = before

    async def pages(self) -> AsyncIterator[Counter[str]]:
        """Do the work, counting "tasks" and "events" moved for each page."""
        end = layout.NEW_TASKS + first_id_at(self._before)
        span = Span(layout.NEW_TASKS, before=end, limit=PAGE)
        while marks := await self._store.scan_marks(span):
            keys = {layout.task_key(*layout.parts(mark)[1:]) for mark in marks}
            while keys:
                if (gone := await self._forget(keys)) is None:
                    yield Counter()
                    continue
                yield Counter(tasks=len(gone), events=sum(len(each.events) for each in gone))
                # A parent may have been passed over for the sake of these.
                tasks = (each.task for each in gone)
                keys = {layout.task_key(task.scope, task.parent) for task in tasks if task.parent}
            span = span._replace(after=marks[-1])

    async def _forget(self, keys: Iterable[str]) -> list[_Idle] | None:
        """None means that something changed meanwhile, and the page should be looked at again."""
        store = self._store
        check = await forgotten_check(store)
        if not (idle := await self._idle(keys)):
            return []
        flags = [
            Put(task.key, revision, encode(replace(task, leaving=True)))
            for revision, task, *_ in idle
            if not task.leaving
        ]
        if (await store.apply(Change(puts=[check, *flags], makes_room=True))).status != "ok":
            return None
        idle = [each for each in await self._idle(it.task.key for it in idle) if each.task.leaving]
        remains = [each for each in await asyncio.gather(*map(self._remains, idle)) if each]
        if not (idle := [each.idle for each in remains]):
            return []
        await self._copy(idle)
        applied = await store.apply(_dropping(remains, check, store.now()))
        return idle if applied.status == "ok" else None

    async def _idle(self, keys: Iterable[str]) -> list[_Idle]:
        """Trails are read last, since what leaves an index enters a trail in the same step."""
        store = self._store
        docs, _ = await store.read(list(keys))
        tasks = [(doc.revision, decode_task(doc.body)) for doc in docs.values()]
        tasks = [(revision, task) for revision, task in tasks if task.status == "running"]
        prefixes = [layout.within(index, t.scope, t.name) for _, t in tasks for index in _INDEXES]
        marks = iter(await store.marks_under(prefixes, 1))
        tasks = [
            each
            for each, calls, children in zip(tasks, marks, marks, strict=True)
            if not calls and not children
        ]
        events = await asyncio.gather(*(self._events(task) for _, task in tasks))
        known = await trails.read(store, (task.key for _, task in tasks))
        idle = []
        for (revision, task), own in zip(tasks, events, strict=True):
            _, trail = known[task.key]
            active_at = max(task.created_at, trail.active_at, *(event.at for event in own))
            if active_at < self._before:
                idle.append(_Idle(revision, task, active_at, trail.days, own))
        return idle

    async def _events(self, task: Task) -> list[Event]:
        marks = all_marks(self._store, layout.within(layout.TASK_EVENTS, task.scope, task.name))
        keys = [layout.EVENTS + layout.parts(mark)[-1] async for mark in marks]
        docs = (await self._store.read(keys))[0] if keys else {}
        return [decode_event(doc.body) for doc in docs.values()]

    async def _remains(self, idle: _Idle) -> _Remains | None:
        """None if its sums do not add up, as dropping them would hide that from an audit."""
        store, task = self._store, idle.task
        starts = [f"{layout.BALANCES}task\t", *(f"{layout.TASK_TOTALS}{d}\t" for d in idle.days)]
        rows = {
            key: row
            for start in starts
            async for key, row in all_sums(store, layout.within(start, task.scope, task.name))
        }
        _, carried = await store.read(sums=[CARRIED + key for key in rows])
        if any(row[1:] != carried[CARRIED + key][1:] for key, row in rows.items()):
            return None
        postings = []
        for key, row in rows.items():
            if key.startswith(layout.TASK_TOTALS) and row[1:] != EMPTY_ROW[1:]:
                # Under no name, so that a report by task still adds up to all that was spent.
                day, scope, _, *rest = layout.parts(key)
                pooled = layout.TASK_TOTALS + layout.SEPARATOR.join([day, scope, "", *rest])
                deltas = list(removal.deltas([0, *row[1:]]))
                postings.append(Posting([pooled, CARRIED + pooled], deltas))
        alerts = await records_of_task(store, task.scope, task.name)
        return _Remains(idle, [*rows, *(CARRIED + key for key in rows)], postings, *alerts)

    async def _copy(self, idle: Sequence[_Idle]) -> None:
        by_path: dict[Path, list[_Idle]] = defaultdict(list)
        for each in idle:
            by_path[self._path_at(each.active_at)].append(each)
        for path, group in by_path.items():
            family = await removal.read_tasks(self._store, (each.task.key for each in group))
            events = [event for each in group for event in each.events]
            await archive_file.prepare(path)
            await archive_file.add(path, Parcel({}, events, [task for _, task in family.values()]))


def _dropping(remains: Sequence[_Remains], check: Put, now: int) -> Change:
    puts, docs, marks = [check._replace(body=encode(now))], [], []
    for (revision, task, _, _, events), _, _, alert_docs, alert_marks in remains:
        puts.append(Put(task.key, revision, None))
        docs += [task.key, trails.key_of(task.key), *alert_docs, *(e.put.key for e in events)]
        marks += [*footprints.of_task(task), *alert_marks]
        marks += (mark for event in events for mark in footprints.of_event(event))
    return Change(
        at=now,
        puts=puts,
        postings=[posting for each in remains for posting in each.postings],
        drop_marks=marks,
        drop_docs=docs,
        drop_sums=[key for each in remains for key in each.sums],
        makes_room=True,
    )
