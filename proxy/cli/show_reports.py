"""Reports and gaps as tables."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Final

from ledger.policy import DEFAULT
from ledger.views import View
from proxy.cli import phrases
from proxy.cli.show_standings import WIDE
from proxy.cli.tables import (
    PLACES,
    UNKNOWN,
    Cell,
    add_row,
    console,
    count,
    counted,
    hanging,
    moment,
    money,
    say,
    table,
)

#: The columns that name a row of each report, by header.
_NAMES: Final = {
    "model": {"Model": "model", "Vendor": "vendor"},
    "task": {"Task": "task", "Key": "scope"},
    "day": {"Day (UTC)": "day"},
    "type": {"Task type": "task_type"},
    "key": {"Key": "scope"},
    "vendor": {"Vendor": "vendor"},
}
_BRIDGE: Final = {
    "degradation_usd": ("Degradation and clamping", "lower effort, model or cap"),
    "unused_output_usd": ("Unused output", "answers below their cap"),
    "input_margin_usd": ("Input margin", "input below its bound"),
    "cache_hits_usd": ("Cache hits", "input at the cache's rate"),
    "unconfirmed_usd": ("Unconfirmed", "may yet be billed"),
}
_FLOOR: Final = "+?"


def _usd(row: View) -> str:
    floor = row["unpriced_calls"] and row["usd"] is not None
    return money(row["usd"], PLACES) + (_FLOOR if floor else "")


def _reasoning(row: View) -> str:
    floor = row["reasoning_unknown_calls"] and row["reasoning_tokens"] is not None
    return count(row["reasoning_tokens"]) + (_FLOOR if floor else "")


def _unconfirmed(row: View) -> str:
    return money(row["unconfirmed_usd"], PLACES) if row["unconfirmed_calls"] else phrases.NOTHING


def report(view: View) -> None:
    since, until, total = view["since"], view["until"], view["total"]
    days = " ".join([f"from {since}"] * bool(since) + [f"to {until}"] * bool(until)) or "all time"
    title = "Cost per accepted task" if view["by"] == "accepted" else f"Spend by {view['by']}"
    say(f"{title}, {days}{' (UTC)' * bool(since or until)}", "bold")
    if not view["data"]:
        say("No calls of named tasks." if view["by"] == "accepted" else "No calls.")
        return
    say()
    (_accepted if view["by"] == "accepted" else _spend)(view)
    if view["rows_left_out"]:
        say(f"The total includes {counted(view['rows_left_out'], 'more row')}: raise --limit.")
    _unknowns(total)
    if view["by"] != "accepted" and total["calls"] > total["unpriced_calls"]:
        _bridge(view["bridge"])


def _spend(view: View) -> None:
    out, total = console(), view["total"]
    wide, names = out.width >= WIDE, dict(_NAMES[view["by"]])
    if view["by"] == "task" and all(row["scope"] == DEFAULT for row in view["data"]):
        del names["Key"]
    columns: list[tuple[str, bool, Callable[[View], Cell]]] = [
        ("Calls", True, lambda row: count(row["calls"])),
        ("Refused", wide, lambda row: count(row["refused_calls"])),
        ("Input", True, lambda row: count(row["input_tokens"])),
        ("Cached", wide, lambda row: count(row["cache_read_tokens"])),
        ("Output", True, lambda row: count(row["output_tokens"])),
        ("Reasoning", wide, _reasoning),
        ("Cost", True, _usd),
        ("Unconfirmed", bool(total["unconfirmed_calls"]), _unconfirmed),
    ]
    figures = {header: cell for header, wanted, cell in columns if wanted}
    shown = table(*names, *(f">{header}" for header in figures))
    for row in view["data"]:
        labels = [row[key] or f"(no {key})" for key in names.values()]
        add_row(shown, *labels, *(cell(row) for cell in figures.values()))
    labels = ["Total", *[""] * (len(names) - 1)]
    add_row(shown, *labels, *(cell(total) for cell in figures.values()), style="bold")
    out.print(shown)


def _accepted(view: View) -> None:
    shown = table("Task type", "Model", "Effort", ">Tasks", ">Accepted", ">Cost", ">Each")

    def add(row: View, *labels: str, style: str | None = None) -> None:
        figures = row["tasks"], row["accepted_tasks"], _usd(row)
        add_row(shown, *labels, *figures, money(row["usd_per_accepted"], PLACES), style=style)

    for kind in view["types"]:
        add(kind, kind["task_type"], "all", "", style="bold")
        for row in view["data"]:
            if row["task_type"] == kind["task_type"]:
                add(row, "", row["model"], row["effort"] or phrases.NOTHING)
    add(view["total"], "Total", "", "", style="bold")
    console().print(shown)
    say()
    hanging(
        "",
        "Each is a row's whole cost, failed tasks included, over its accepted tasks. A task is "
        "accepted by a passed verdict that is not self-assessed, and counts in every row it used.",
        "dim",
    )
    if calls := view["without_task"]["calls"]:
        say(f"Left out: {counted(calls, 'call')} with no task, {_usd(view['without_task'])}.")


def _unknowns(total: View) -> None:
    notes = []
    if calls := total["unpriced_calls"]:
        notes.append(f"The cost of {counted(calls, 'call')} is {UNKNOWN} (+?), for want of a rate.")
    if calls := total["reasoning_unknown_calls"]:
        notes.append(f"There is no reasoning count for {counted(calls, 'call')}.")
    if calls := total["unconfirmed_calls"]:
        notes.append(
            f"There is no receipt for {counted(calls, 'call')}, whose worst case is not in the "
            "cost: see threebooks resolve."
        )
    if notes:
        say()
    for note in notes:
        hanging("", note, "yellow")


def _bridge(bridge: View) -> None:
    amounts = {name: Decimal(bridge[name]) for name in bridge if name.endswith("_usd")}
    # As many places as any amount has, so that the column adds up as it is printed.
    places = max(2, *(len(bridge[name].partition(".")[2]) for name in amounts))
    shown = table("From the limits to the bill", ">USD", "")
    add_row(shown, "Worst case, as asked", money(amounts["worst_case_usd"], places), "")
    for name, (label, why) in _BRIDGE.items():
        less = amounts[name]
        signed = f"+{money(-less, places)}" if less < 0 else money(-less, places)
        add_row(shown, f"  {label}", signed, "use above what was held" if less < 0 else why)
    add_row(shown, "Billed", money(amounts["billed_usd"], places), "", style="bold")
    add_row(shown, "  of which retries", money(amounts["retry_usd"], places), "")
    say()
    console().print(shown)


def gaps(view: View) -> None:
    if not view["summary"]:
        say("No gaps found.")
        return
    out = console()
    wide = out.width >= WIDE
    summary = table("Kind", "Cause", ">Gaps", ">Tokens", ">Worth", *["Meaning"] * wide)
    for column in summary.columns[:5]:
        column.no_wrap = True
    for row in view["summary"]:
        tokens = "" if row["tokens"] is None else row["tokens"]
        usd = "" if row["usd"] is None else money(row["usd"], PLACES)
        meaning = [row["meaning"] or ""] * wide
        add_row(summary, row["kind"], row["cause"], row["count"], tokens, usd, *meaning)
    out.print(summary)
    if not view["complete"]:
        say("That covers the newest calls only. For older ones, use --until.", "yellow")
    _newest(view["data"], sum(row["count"] for row in view["summary"]))


def _newest(rows: Sequence[View], total: int) -> None:
    say()
    say("Each gap" if len(rows) == total else f"The newest {len(rows):,} of {total:,}", "bold")
    previous = None
    for gap in rows:
        model = f"{gap.get('model_version') or gap.get('model')}"
        if gap.get("call_id"):
            origin = [moment(gap["started_at"]), gap["call_id"], gap["task"], model]
        else:
            origin = [gap["day"], f"the bill of {gap['vendor']}", model]
        if origin != previous:
            say("  ".join(origin), "dim")
        hanging("  ", phrases.gap(gap))
        previous = origin
