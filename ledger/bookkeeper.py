"""Book outcomes exactly once, through store outages and other processes' crashes."""

import asyncio
import logging
from collections.abc import Callable
from typing import Final

from msgspec import json
from msgspec.structs import replace

from ledger import changes, layout
from ledger.amounts import SECOND
from ledger.history.register import find_archived
from ledger.outcomes import abandoned
from ledger.planning import Rows
from ledger.records import Call, Gap, Opening, Outcome, decode_call, encode
from ledger.spool import Spool, Waiting
from ledger.stores.base import Change, Put, Store, StoreError
from ledger.tasks import Task, TaskWrite, new_task

log = logging.getLogger("threebooks")

#: Told of each outcome that this process books, with the call's balances where they are known.
#: It must not block.
Listener = Callable[[Call, Rows], None]

_SWEEP_PAGE: Final = 256
_MODELS_REMEMBERED: Final = 4_096


class Bookkeeper:
    def __init__(self, store: Store, spool: Spool) -> None:
        self.store = store
        self.spool = spool
        self.listeners: list[Listener] = []
        #: Told of gaps added to a call that has ended already; see `ledger.annotations`.
        self.gap_listeners: list[Callable[[Call, tuple[Gap, ...]], None]] = []
        #: The calls in flight in this process, whose leases it renews.
        self.live: set[str] = set()
        #: Why the store last failed, until it answers again.
        self.outage: str | None = None
        self._sweep_from = 0
        self._versions: dict[str, str] = {}

    async def close(
        self, call: Call, outcome: Outcome, tasks: tuple[Task, ...] = (), lease: int | None = None
    ) -> tuple[Call, Rows]:
        """Book the outcome of a call held by this process; on disk, if the store fails."""
        opening = call.opening
        try:
            if self.outage is None:
                version = outcome.model_version
                key = f"{layout.MODELS}{opening.vendor}\t{opening.model}"
                if version is not None and self._versions.get(key) != version:
                    outcome = await self._note_version(key, version, outcome)
                after = Call(opening, (*call.outcomes, outcome))
                applied = await self.store.apply(changes.following(call, after, lease))
                if applied.status != "ok":
                    return await self.merge(Waiting(opening, outcome, tasks, lease))
                self.tell(after, applied.sums)
                return after, applied.sums
        except StoreError as error:
            self.failed(error)
        finally:
            self.live.discard(opening.id)
        await self.spool.add(Waiting(opening, outcome, tasks, lease))
        return Call(opening, (*call.outcomes, outcome)), {}

    async def merge(self, waiting: Waiting) -> tuple[Call, Rows]:
        """Book an entry on top of whatever the store has of its call, which may be nothing."""
        opening, outcome = waiting.opening, waiting.outcome
        while True:
            lease = waiting.lease or self.store.now() + 30 * SECOND
            [entries] = await self.store.entries([opening.id])
            if not entries:
                if (archived := await find_archived(self.store, opening.id)) is not None:
                    if outcome is not None and changes.may_follow(archived, outcome):
                        entry = encode(waiting).decode()
                        log.error("Not booking this entry, as its call is archived: %s", entry)
                    return archived, {}
                after = Call(opening, () if outcome is None else (outcome,))
                change = changes.entering(after, await self._missing(opening, waiting.tasks), lease)
            else:
                before = decode_call(entries)
                if outcome is None or not changes.may_follow(before, outcome):
                    return before, {}
                after = Call(before.opening, (*before.outcomes, outcome))
                change = changes.following(before, after, lease)
            applied = await self.store.apply(change)
            if applied.status == "ok":
                if outcome is not None:
                    self.tell(after, applied.sums)
                return after, applied.sums

    def tell(self, call: Call, rows: Rows) -> None:
        for listener in self.listeners:
            try:
                listener(call, rows)
            except Exception:  # A listener's fault must not cost a caller its answer.
                log.exception("A listener failed on call %s", call.id)

    def failed(self, error: StoreError) -> None:
        if self.outage is None:
            log.error("The store is unavailable: %s", error)
        self.outage = str(error)

    async def tend(self, lease_seconds: float) -> None:
        """One round of upkeep: renew our leases, book what waits, and find others' crashes."""
        lease = int(lease_seconds * SECOND)
        try:
            if self.outage is not None:
                await self.store.health()
                log.warning("The store is back")
                self.outage = None
                # Nobody could renew a lease meanwhile, so give everyone the time to.
                self._sweep_from = self.store.now() + lease
            if self.live:
                await self.store.renew(list(self.live), self.store.now() + lease)
            if await self.unspool() == 0 and self.store.now() >= self._sweep_from:
                await self.sweep()
        except StoreError as error:
            self.failed(error)

    async def unspool(self) -> int:
        """Book a page of the entries that wait on disk, and say how many there were."""
        page = await self.spool.page()
        by_call: dict[str, list[Waiting]] = {}
        for waiting in page:
            by_call.setdefault(waiting.opening.id, []).append(waiting)

        async def book(entries: list[Waiting]) -> None:
            for waiting in entries:
                await self.merge(waiting)
                self.spool.remove(waiting)

        for result in await asyncio.gather(*map(book, by_call.values()), return_exceptions=True):
            if result is not None:
                raise result
        return len(page)

    async def sweep(self) -> int:
        """Make the calls whose leases have expired unconfirmed, and say how many there were."""
        swept = 0
        while expired := await self.store.leases(now := self.store.now(), _SWEEP_PAGE):
            ids = [call_id for call_id, _ in expired if call_id not in self.live]
            calls = [decode_call(found) for found in await self.store.entries(ids) if found]
            pairs = [
                (call, Call(call.opening, (*call.outcomes, abandoned(call, now))))
                for call in calls
                if call.state == "held"
            ]
            results = await asyncio.gather(
                *(self.store.apply(changes.following(*p)) for p in pairs)
            )
            for (_, after), applied in zip(pairs, results, strict=True):
                if applied.status == "ok":
                    self.tell(after, applied.sums)
                    swept += 1
            if len(pairs) < _SWEEP_PAGE:
                break
        return swept

    async def _missing(self, opening: Opening, tasks: tuple[Task, ...]) -> TaskWrite:
        if not tasks:
            made = new_task(opening.scope, opening.task, opening.started_at, opening.lone)
            tasks = (replace(made, type=opening.task_type),)
        docs, _ = await self.store.read([task.key for task in tasks])
        write = TaskWrite()
        for task in tasks:
            if task.key not in docs:
                write.add(0, None, task)
        return write

    async def _note_version(self, key: str, version: str, outcome: Outcome) -> Outcome:
        """Record which version a model serves. The one call that sees it change gets a gap."""
        if len(self._versions) >= _MODELS_REMEMBERED:
            self._versions.clear()
        self._versions[key] = version
        doc = (await self.store.read([key]))[0].get(key)
        earlier = None if doc is None else json.decode(doc.body, type=str)
        if earlier == version:
            return outcome
        put = Put(key, 0 if doc is None else doc.revision, json.encode(version))
        if (await self.store.apply(Change(puts=[put]))).status != "ok" or earlier is None:
            return outcome
        gap = Gap("model_changed", "model", earlier, version, "vendor")
        return replace(outcome, gaps=(*outcome.gaps, gap))
