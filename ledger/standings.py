"""How tasks and accounts stand now, in public form."""

from typing import Final

from ledger import layout
from ledger.accounts import Account, Terms, shared_terms, terms_of
from ledger.errors import NotFound
from ledger.ids import iso
from ledger.keyring import Keyring, unusable
from ledger.paging import all_marks
from ledger.planning import Rows
from ledger.policy import DEFAULT, Policy
from ledger.queries import PAGE_DEFAULT, CallFilter, Page, id_span, list_calls
from ledger.records import Rule
from ledger.stores.base import Span, Store
from ledger.tasks import DEPTH_MAX, Task, ceilings_of, decode_task, task_terms, tightest, type_of
from ledger.views import View, balance_view, limits_view, refusal_view, standing_view

STOPS_SHOWN: Final = 100
#: The page at /ui knows this figure, and takes a full list to mean that there may be more.
_CHILDREN_SHOWN: Final = 100
_LOOKED_AT_MAX: Final = 2_000


async def find_task(store: Store, scope: str, name: str) -> tuple[int, Task] | None:
    """A task and the revision that it is at."""
    key = layout.task_key(layout.checked_name(scope, "scope"), layout.checked_name(name, "task"))
    doc = (await store.read([key]))[0].get(key)
    return None if doc is None else (doc.revision, decode_task(doc.body))


def no_such_task(scope: str, name: str) -> NotFound:
    return NotFound(f"There is no task '{name}' in scope '{scope}'.", "task", "task_not_found")


def task_summary(task: Task, policy: Policy, rows: Rows, now: int) -> View:
    """A task's own ceiling and balance, which includes its sub-tasks' spending."""
    ceilings = ceilings_of(task, type_of(task, policy))
    limits = tightest(ceilings)
    holds = not ceilings or any(ceiling.mode != "soft" for ceiling in ceilings)
    return {
        "id": task.name,
        "scope": task.scope,
        "type": task.type,
        "parent": task.parent,
        "created_at": iso(task.created_at),
        "status": task.status,
        "pause": None if task.pause is None else refusal_view(task.pause),
        "accepted": task.accepted,
        "ceiling": limits_view(limits),
        **balance_view(rows[task.account.key], limits, now, holds),
    }


async def task_standing(store: Store, policy: Policy, keys: Keyring, scope: str, name: str) -> View:
    """A task with its stop chain, and every ceiling that its next call would meet."""
    found = await find_task(store, scope, name)
    if found is None:
        raise no_such_task(scope, name)
    task = ancestor = found[1]
    now = store.now()
    terms = task_terms(task, policy, now)
    for _ in range(DEPTH_MAX):
        if not ancestor.parent or not (found := await find_task(store, scope, ancestor.parent)):
            break
        ancestor = found[1]
        terms = terms.join(task_terms(ancestor, policy, now))
    await keys.refresh()
    terms = terms.join(shared_terms(policy, keys.named(scope), now))
    _, rows = await store.read(sums=terms.accounts)
    stopped = CallFilter(
        name, scope, newest_first=True, where=lambda c: c.standing.stop is not None
    )
    calls, _ = await list_calls(store, stopped, limit=STOPS_SHOWN)
    prefix = layout.within(layout.CHILDREN, scope, name)
    children = await store.scan_marks(Span(prefix, limit=_CHILDREN_SHOWN))
    return {
        **task_summary(task, policy, rows, now),
        "stops": [call.standing.stop for call in reversed(calls)],
        "children": [mark[len(prefix) :] for mark in children],
        "accounts": [standing_view(rule, rows[rule.account], now) for rule in terms.rules],
    }


async def list_tasks(
    store: Store,
    policy: Policy,
    cursor: str | None = None,
    limit: int = PAGE_DEFAULT,
    scope: str | None = None,
    status: str | None = None,
) -> Page[View]:
    """Tasks, the newest first."""
    if status == "paused":
        paused = [layout.task_key(*layout.parts(m)) async for m in all_marks(store, layout.PAUSED)]
        tasks = sorted(await _read_tasks(store, paused), key=lambda t: t.serial, reverse=True)
        tasks = [t for t in tasks if scope in (None, t.scope) and t.serial < (cursor or "~")]
        cursor = None
    else:
        tasks, cursor = await _newest_tasks(store, cursor, limit + 1, scope, status)
    if len(tasks) > limit:
        tasks, cursor = tasks[:limit], tasks[limit - 1].serial
    _, rows = await store.read(sums=[task.account.key for task in tasks])
    now = store.now()
    return Page([task_summary(task, policy, rows, now) for task in tasks], cursor)


async def _newest_tasks(
    store: Store, cursor: str | None, count: int, scope: str | None, status: str | None
) -> tuple[list[Task], str | None]:
    tasks: list[Task] = []
    for _ in range(0, _LOOKED_AT_MAX, count):
        marks = await store.scan_marks(id_span(layout.NEW_TASKS, cursor, count, True))
        named = [layout.parts(mark) for mark in marks]
        keys = [layout.task_key(owner, name) for _, owner, name in named if scope in (None, owner)]
        tasks += [task for task in await _read_tasks(store, keys) if status in (None, task.status)]
        cursor = named[-1][0] if len(marks) == count else None
        if cursor is None or len(tasks) >= count:
            break
    return tasks, cursor


async def _read_tasks(store: Store, keys: list[str]) -> list[Task]:
    docs, _ = await store.read(keys)
    return [decode_task(docs[key].body) for key in keys if key in docs]


async def shared_rules(store: Store, policy: Policy, keys: Keyring) -> tuple[list[Rule], Rows]:
    """The ceilings of the ledger, each team and each usable key, with this period's balances."""
    await keys.refresh()
    now = store.now()
    every: list[Terms] = [shared_terms(policy, None, now)]
    for team, ceilings in policy.teams.items():
        every.append(terms_of(Account("team", "", team), ceilings, now, policy.zone))
    for key in keys.all():
        if key.name != DEFAULT and not unusable(key, now):
            every.append(terms_of(Account("key", "", key.name), key.ceilings, now, policy.zone))
    _, rows = await store.read(sums=[key for terms in every for key in terms.accounts])
    return [rule for terms in every for rule in terms.rules], rows


async def account_standings(store: Store, policy: Policy, keys: Keyring) -> list[View]:
    rules, rows = await shared_rules(store, policy, keys)
    now = store.now()
    return [standing_view(rule, rows[rule.account], now) for rule in rules]
