"""Entries that are not calls: verdicts, pauses, and who changed what, and when."""

from typing import Any

from msgspec import field, json

from ledger import layout
from ledger.ids import new_id
from ledger.records import Record, encode
from ledger.stores.base import Put
from ledger.tasks import Task, TaskWrite


class Event(Record, frozen=True):
    id: str
    at: int
    #: "ceiling_changed", "paused", "approved", "denied", "verdict", "key_created", ...
    kind: str
    actor: str
    scope: str | None = None
    task: str | None = None
    note: str | None = None
    #: Already in its public form.
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def put(self) -> Put:
        return Put(layout.EVENTS + self.id, 0, encode(self))


decode_event = json.Decoder(Event).decode


def new_event(kind: str, actor: str, now: int, **details: Any) -> Event:
    """An event of the whole ledger."""
    return Event(new_id(now), now, kind, actor, details=details)


def task_event(
    write: TaskWrite,
    task: Task,
    kind: str,
    actor: str,
    now: int,
    note: str | None = None,
    **details: Any,
) -> Event:
    """Add an event of a task to the write that brings it about."""
    event = Event(new_id(now), now, kind, actor, task.scope, task.name, note, details)
    write.puts.append(event.put)
    write.marks.append(layout.within(layout.TASK_EVENTS, task.scope, task.name) + event.id)
    return event
