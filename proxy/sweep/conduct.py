"""Begin or resume a sweep, run what is due, and leave its report in its folder."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Final, NamedTuple

from msgspec import json
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ledger.errors import BadRequest
from ledger.ids import iso, new_id
from ledger.ledger import Ledger
from ledger.standings import find_task, task_standing
from ledger.views import View
from proxy import wrapper
from proxy.cli import tables
from proxy.sweep import plot
from proxy.sweep.arms import Arm
from proxy.sweep.folder import FORMAT, PLOT, REPORT, Folder, Plan, Sweep, changes, digests
from proxy.sweep.items import Item
from proxy.sweep.report import report_of
from proxy.sweep.runner import Options, Runner, schedule

INTERRUPTED: Final = "It was interrupted."


class Request(NamedTuple):
    items: Sequence[Item]
    arms: list[Arm]
    folder: Folder
    #: The ceiling, type and key. Its task is named here.
    job: wrapper.Job
    actor: str
    options: Options
    #: What the snippet calls its task type.
    type_name: str
    earlier: Sweep | None
    #: Gives the URL of a daemon on this ledger.
    daemon: Callable[[wrapper.Prepared], AbstractAsyncContextManager[str]]


def tell(words: str) -> None:
    tables.console(stderr=True).print(tables.text(words), soft_wrap=True)


async def conduct(ledger: Ledger, request: Request) -> View:
    folder = request.folder
    with folder.claimed():
        sweep, prepared = await _open(ledger, request)
        plan, runner = sweep.plan, Runner(sweep, folder, ledger.store, request.options)
        if due := schedule(sweep, request.items, request.options.retry):
            async with request.daemon(prepared) as url:
                await _run(runner, url, prepared.secret, due)
        for arm, why in runner.given_up.items():
            tell(f"Gave up on {arm}: {why}")
        standing = await task_standing(
            ledger.store, ledger.policy, ledger.keys, plan.scope, plan.task
        )
        report = report_of(sweep, standing, runner.stopped, request.type_name, request.earlier)
        folder.write(REPORT, json.format(json.encode(report)) + b"\n")
        folder.write(PLOT, plot.draw(report))
    return report


async def _open(ledger: Ledger, request: Request) -> tuple[Sweep, wrapper.Prepared]:
    folder, job = request.folder, request.job
    if (sweep := folder.read()) is None:
        name = f"sweep-{new_id(ledger.store.now())[-10:]}"
        prepared = await wrapper.prepare(ledger, job._replace(task=name), request.actor)
        began, items = prepared.standing["created_at"], digests(request.items)
        plan = Plan(FORMAT, name, prepared.scope, began, job.task_type, items, request.arms)
        return folder.begin(plan), prepared
    plan = sweep.plan
    if found := changes(plan, request.items, request.arms, job.task_type):
        raise BadRequest(
            f"{folder.path} holds another sweep ({'; '.join(found)}). Nothing was sent. To run "
            f"this one beside it, add --out NEW --compare {folder.path}"
        )
    stored = await find_task(ledger.store, plan.scope, plan.task)
    if stored is None or iso(stored[1].created_at) != plan.created_at:
        raise BadRequest(
            f"This ledger lacks {plan.task}, which has the ceiling of the sweep in {folder.path}. "
            "Give the --config and --data-dir that it began with, or another --out."
        )
    prepared = await wrapper.prepare(ledger, job._replace(task=plan.task), request.actor)
    if prepared.scope != plan.scope:
        raise BadRequest(f"The sweep in {folder.path} began under '{plan.scope}'. Use that key.")
    tell(f"Resuming {plan.task} in {folder.path}. The ceiling counts what it has spent so far.")
    return sweep, prepared


async def _run(
    runner: Runner, url: str, secret: str | None, due: Sequence[tuple[Arm, Item]]
) -> None:
    console = tables.console(stderr=True)
    columns = ("Trials", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, redirect_stdout=False) as progress:
        bar = progress.add_task("", total=len(due))
        work = asyncio.create_task(runner.run(url, secret, due, lambda: progress.advance(bar)))

        def interrupt() -> None:
            if runner.stopped:
                work.cancel()
            else:
                tell(
                    "Waiting for the trials in flight, which are paid for. Ctrl-C again drops them."
                )
                runner.stop(INTERRUPTED)

        with _on_signals(interrupt):
            await asyncio.wait([work])
    if not work.cancelled():
        work.result()


@contextlib.contextmanager
def _on_signals(handler: Callable[[], None]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    numbers = () if sys.platform == "win32" else (signal.SIGINT, signal.SIGTERM)
    for number in numbers:
        loop.add_signal_handler(number, handler)
    try:
        yield
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)
