"""Put each item to each arm through the daemon, paying for none twice."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Final, NamedTuple

from aiohttp import ClientError, ClientSession, ClientTimeout, TCPConnector
from msgspec import json
from msgspec.structs import replace

from ledger.errors import BadRequest
from ledger.queries import CallFilter, each_call
from ledger.records import Call
from ledger.stores.base import Store, StoreError
from proxy.dialects.replies import mapping, parse
from proxy.sweep.arms import Arm
from proxy.sweep.folder import Folder, Sweep
from proxy.sweep.items import Item, digest
from proxy.sweep.trials import Heard, Trial, grade, trial_of

#: An arm is given up for this run after so many errors in a row.
ERRORS_IN_A_ROW_MAX: Final = 5
#: How often a request is sent that is turned away for now, at no cost.
TRIES_MAX: Final = 4
PAUSE_SECONDS_MAX: Final = 60
#: The daemon's own timeouts come first. This one is for a daemon that hangs.
REQUEST_SECONDS_MAX: Final = 3_600

_FOR_NOW: Final = (429, 503, 529)
_CUT_BACK: Final = {
    "fewer_samples": "A ceiling could not pay for all the samples of a trial.",
    "cap_lowered": "A ceiling could not pay for the whole output cap of a trial.",
    "degraded": "The task type's degrade steps began to change the arms. Use a --type with none.",
}


class Options(NamedTuple):
    concurrency: int
    #: Whether to pay again for trials that were billed and gave no grade.
    retry: bool
    keep_answers: bool


def is_due(trial: Trial | None, retry: bool) -> bool:
    if trial is None:
        return True
    return not trial.graded and (retry or not trial.calls or trial.outcome == "refused")


def schedule(sweep: Sweep, items: Sequence[Item], retry: bool) -> list[tuple[Arm, Item]]:
    """Item by item, so that wherever a sweep stops, its arms have had the same items.

    Items are shuffled, as files are often sorted by topic or difficulty. The arms take turns to
    go first, since the later ones may find the prompt in a vendor's cache.
    """
    arms = [arm for arm in sweep.plan.arms if not arm.skipped]
    return [
        (arm, item)
        for turn, item in enumerate(sorted(items, key=lambda item: digest(item.id)))
        for arm in arms[turn % len(arms) :] + arms[: turn % len(arms)]
        if is_due(sweep.trials.get((arm.name, item.id)), retry)
    ]


class Runner:
    def __init__(self, sweep: Sweep, folder: Folder, store: Store, options: Options) -> None:
        self._sweep, self._folder, self._store, self._options = sweep, folder, store, options
        self._arms = {arm.name: number for number, arm in enumerate(sweep.plan.arms, 1)}
        self._items = {name: number for number, name in enumerate(sweep.plan.items, 1)}
        self._errors: Counter[str] = Counter()
        self._stopping = asyncio.Event()
        #: Why the sweep stopped early, and why each arm that was given up was.
        self.stopped: str | None = None
        self.given_up: dict[str, str] = {}

    def stop(self, why: str) -> None:
        """Start no further trial. Those in flight are billed, so they are heard out."""
        self.stopped = self.stopped or why
        self._stopping.set()

    async def run(
        self,
        url: str,
        secret: str | None,
        due: Sequence[tuple[Arm, Item]],
        ended: Callable[[], None],
    ) -> None:
        plan = self._sweep.plan
        headers = {"Content-Type": "application/json", "X-Parent-Task-Id": plan.task}
        if plan.task_type:
            headers["X-Task-Type"] = plan.task_type
        if secret:
            headers["Authorization"] = f"Bearer {secret}"
        timeout, connector = ClientTimeout(total=REQUEST_SECONDS_MAX), TCPConnector(limit=0)
        async with ClientSession(headers=headers, timeout=timeout, connector=connector) as client:
            queue, target = iter(due), f"{url}/v1/chat/completions"
            count = self._options.concurrency
            await asyncio.gather(*(self._work(client, target, queue, ended) for _ in range(count)))

    async def _work(
        self,
        client: ClientSession,
        url: str,
        queue: Iterator[tuple[Arm, Item]],
        ended: Callable[[], None],
    ) -> None:
        for arm, item in queue:
            if self.stopped:
                return
            try:
                if arm.name not in self.given_up:
                    await self._try(client, url, arm, item)
            except (BadRequest, StoreError) as error:
                self.stop(str(error))
            ended()

    async def _try(self, client: ClientSession, url: str, arm: Arm, item: Item) -> None:
        # Calls under a task that has no line yet were made by a run that was then killed.
        while calls := await self._calls(self._task(arm, item)):
            if not is_due(self._record(arm, item, None, calls), self._options.retry):
                return
        for tries in range(1, TRIES_MAX + 1):
            if self.stopped:
                return
            task = self._task(arm, item)
            heard = await _send(client, url, task, arm, item)
            calls = await self._calls(task)
            trial = self._record(arm, item, heard, calls)
            if heard is None:
                self.stop("The daemon stopped answering.")
                return
            if trial.calls or heard.status not in _FOR_NOW or tries == TRIES_MAX:
                self._heed(trial, heard)
                return
            asked = heard.headers.get("Retry-After", "")
            pause = float(asked) if asked.isdecimal() else 2**tries
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), min(pause, PAUSE_SECONDS_MAX))

    def _task(self, arm: Arm, item: Item) -> str:
        """Each trial is a task, so that one's failed verdict cannot raise another's effort."""
        attempt = self._sweep.attempts[arm.name, item.id] + 1
        return f"{self._sweep.plan.task}.{self._arms[arm.name]}.{self._items[item.id]}.{attempt}"

    async def _calls(self, task: str) -> list[Call]:
        wanted = CallFilter(task, self._sweep.plan.scope)
        return [call async for call in each_call(self._store, wanted)]

    def _record(self, arm: Arm, item: Item, heard: Heard | None, calls: list[Call]) -> Trial:
        given = grade(arm, item, heard, calls)
        trial = trial_of(arm, item, self._task(arm, item), given, heard, calls)
        if not self._options.keep_answers:
            trial = replace(trial, answer=None)
        self._sweep.add(trial)
        self._folder.append(trial)
        return trial

    def _heed(self, trial: Trial, heard: Heard) -> None:
        if trial.reason == "model_unpriced":
            self.given_up[trial.arm] = heard.message
        elif trial.outcome == "refused":
            self.stop(_CUT_BACK.get(trial.reason or "", heard.message))
        elif trial.outcome != "error":
            self._errors[trial.arm] = 0
        else:
            self._errors[trial.arm] += 1
            if self._errors[trial.arm] >= ERRORS_IN_A_ROW_MAX:
                last = trial.reason if heard.status == 200 else heard.message
                self.given_up[trial.arm] = f"{ERRORS_IN_A_ROW_MAX} errors in a row. Last: {last}"


async def _send(client: ClientSession, url: str, task: str, arm: Arm, item: Item) -> Heard | None:
    body, began = json.encode(arm.request | {"messages": item.messages}), perf_counter()
    try:
        async with client.post(
            url, data=body, headers={"X-Task-Id": task}, allow_redirects=False
        ) as response:
            data = await response.read()
    except (ClientError, OSError):
        return None
    return Heard(response.status, response.headers, mapping(parse(data)), perf_counter() - began)
