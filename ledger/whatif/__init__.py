"""Replay a store's history under a proposed policy. It only reads."""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from typing import Final

from ledger import layout
from ledger.accounts import NEVER
from ledger.events import Event, decode_event
from ledger.ids import iso
from ledger.keyring import Keyring
from ledger.paging import PAGE, read_calls
from ledger.policy import Policy
from ledger.queries import id_span
from ledger.stores.base import Store
from ledger.tasks import decode_task
from ledger.views import View
from ledger.whatif.recorded import Model, Models
from ledger.whatif.replay import Replay, task_names
from ledger.whatif.summary import summarise

__all__ = ["Model", "Models", "whatif"]

UNKNOWABLE: Final = (
    "Callers are replayed as they were recorded. A real one that is refused, cut short or given "
    "another model would go on differently, and may retry.",
    "Lower effort and wrap_up are counted as saving nothing. Another model is priced for the same "
    "tokens.",
    "A call that was refused or cut short has no record of what it would have used, so a looser "
    "config can cost more than is shown.",
)


async def whatif(
    store: Store,
    policy: Policy,
    models: Models,
    steerable: Collection[str],
    *,
    since: int | None = None,
    until: int | None = None,
    limit: int = 100,
    progress: Callable[[int, int], None] = lambda calls, at: None,
) -> View:
    """`progress` is told how many calls have been replayed, and the time that they reach."""
    # With no configured keys, a keyring has nothing to write.
    keys = Keyring(store, Policy())
    await keys.refresh()
    # A fixed end, so that a busy ledger cannot keep the replay going.
    newest = await store.scan_calls(
        id_span("", None, 1, True, 0, NEVER if until is None else until)
    )
    end = int(newest[0][:14], 16) + 1 if newest else 0
    replay, events = Replay(policy, models, steerable, keys.named), _Events(store)
    cursor = first = last = None
    with closing(replay.runs):
        while ids := await store.scan_calls(id_span("", cursor, PAGE, False, since or 0, end)):
            calls, cursor = await read_calls(store, ids), ids[-1]
            named = ((c.opening.scope, name) for c in calls for name in task_names(c.opening))
            await _introduce(store, replay, named)
            for call in calls:
                while (event := await events.before(call.id)) is not None:
                    if event.scope and event.task:
                        await _introduce(store, replay, [(event.scope, event.task)])
                        replay.event(event)
                replay.call(call)
                first, last = first or call.opening.started_at, call.opening.started_at
            replay.tidy()
            progress(replay.calls, last or 0)
        replay.finish()
        summary = summarise(replay.runs, limit)
    notes = list(UNKNOWABLE)
    if since is not None:
        notes.append(f"Every balance starts at zero at {iso(since)}, even within a period or task.")
    return {
        "first_call_at": None if first is None else iso(first),
        "last_call_at": None if last is None else iso(last),
        "calls": replay.calls,
        "refusals_lifted": replay.let_through,
        **summary,
        "notes": notes,
    }


async def _introduce(store: Store, replay: Replay, tasks: Iterable[tuple[str, str]]) -> None:
    """Read the tasks that the replay has not met, for their types and their callers' ceilings."""
    keys = {layout.task_key(scope, name) for scope, name in tasks}
    if new := [key for key in keys if replay.runs.get(key) is None]:
        docs, _ = await store.read(new)
        replay.stored.update((key, decode_task(doc.body)) for key, doc in docs.items())


class _Events:
    """The store's events in order, a page at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._page = deque[Event]()
        self._cursor: str | None = None
        self._ended = False

    async def before(self, call_id: str) -> Event | None:
        if not self._page and not self._ended:
            found = await self._store.scan_docs(id_span(layout.EVENTS, self._cursor, PAGE, False))
            self._page.extend(decode_event(doc.body) for _, doc in found)
            self._ended = len(found) < PAGE
            self._cursor = self._page[-1].id if found else None
        return self._page.popleft() if self._page and self._page[0].id < call_id else None
