"""A call's life cycle, and the atomic change that each step of it makes in a store."""

from collections.abc import Sequence
from typing import Final

from ledger import layout
from ledger.accounts import deltas
from ledger.records import Call, Outcome, State, encode
from ledger.stores.base import Append, Bound, Change, Posting
from ledger.tasks import TaskWrite
from ledger.totals import totals_posting

#: The states that can follow each state. What the vendor says replaces what stood in for it,
#: however late; a receipt is final.
FOLLOWS: Final[dict[State, frozenset[State]]] = {
    "held": frozenset({"held", "settled", "released", "unconfirmed"}),
    "unconfirmed": frozenset({"settled", "released", "unconfirmed", "resolved"}),
    "resolved": frozenset({"settled", "released"}),
    "settled": frozenset(),
    "released": frozenset(),
    "refused": frozenset(),
}


def may_follow(call: Call, outcome: Outcome) -> bool:
    """Whether an outcome is news. Booking the same one again changes nothing."""
    return outcome.state in FOLLOWS[call.state] and not any(
        (earlier.state, earlier.at) == (outcome.state, outcome.at) for earlier in call.outcomes
    )


def entering(call: Call, tasks: TaskWrite, lease: int, bounds: Sequence[Bound] = ()) -> Change:
    """Put a call that a store does not have into it, in whatever state the call is."""
    opening, outcome = call.opening, call.standing
    marks = [f"{layout.TASK_CALLS}{opening.scope}\t{opening.task}\t{opening.id}", *tasks.marks]
    postings = []
    if added := deltas(outcome.charge, outcome.state):
        postings.append(Posting(opening.accounts, added))
    if outcome.state != "held":
        postings.append(totals_posting(call))
    if outcome.state == "unconfirmed":
        marks.append(layout.UNCONFIRMED + opening.id)
    if call.gaps:
        marks.append(layout.WITH_GAPS + opening.id)
    return Change(
        at=opening.started_at,
        append=Append(opening.id, 0, (encode(opening), *map(encode, call.outcomes))),
        lease=lease if outcome.state == "held" else None,
        puts=tasks.puts,
        bounds=bounds,
        postings=postings,
        marks=marks,
        drop_marks=tasks.drop_marks,
    )


def following(before: Call, after: Call, lease: int | None = None) -> Change:
    """Append `after`'s last outcome, reversing all that `before` stood for."""
    opening, outcome, was = before.opening, after.outcomes[-1], before.state
    old = before.outcomes[-1].charge if before.outcomes else opening.limit.hold.amounts
    moved = deltas(old, was, -1) + deltas(outcome.charge, outcome.state)
    postings = [Posting(opening.accounts, moved)]
    if was != "held":
        postings.append(totals_posting(before, -1))
    if outcome.state != "held":
        postings.append(totals_posting(after))
    marks: list[str] = []
    drop_marks: list[str] = []
    if (outcome.state == "unconfirmed") != (was == "unconfirmed"):
        (drop_marks if was == "unconfirmed" else marks).append(layout.UNCONFIRMED + opening.id)
    if (outcome.gaps or before.outcomes) and bool(after.gaps) != bool(before.gaps):
        (drop_marks if before.gaps else marks).append(layout.WITH_GAPS + opening.id)
    return Change(
        at=opening.started_at,
        append=Append(opening.id, 1 + len(before.outcomes), (encode(outcome),)),
        lease=lease if outcome.state == "held" else None,
        postings=postings,
        marks=marks,
        drop_marks=drop_marks,
    )
