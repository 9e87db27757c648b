"""The way down: which effort, model and instructions a task's next call gets."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Final

from msgspec import Struct

from ledger.accounts import used
from ledger.planning import Rows
from ledger.policy import TaskType
from ledger.records import Rule


class Steering(Struct, frozen=True, gc=False):
    """How a task's type and history change a request before it is planned."""

    effort_default: str | None = None
    effort_max: str | None = None
    #: Levels to go up by, after failed verdicts.
    raised: int = 0
    thinking_limit: int | None = None
    #: What the degrade steps taken so far add up to.
    effort: str | None = None
    model: str | None = None
    wrap_up: bool = False


UNSTEERED: Final = Steering()


def steering(task_type: TaskType, raised: int, steps_taken: int) -> Steering:
    effort = model = None
    wrap_up = False
    for step in task_type.degrade[:steps_taken]:
        effort, model, wrap_up = step.effort or effort, step.model or model, step.wrap_up or wrap_up
    result = Steering(
        task_type.effort_default,
        task_type.effort_max,
        raised if task_type.effort_max else 0,
        task_type.per_call.reasoning_tokens,
        effort,
        model,
        wrap_up,
    )
    return UNSTEERED if result == UNSTEERED else result


def share_used(rules: Sequence[Rule], rows: Rows, now: int) -> Fraction:
    """The share of its most-used dimension that has gone, holds aside, under any of the rules."""
    return max(
        (
            Fraction(used(rows[rule.account], dimension, now), limit) if limit else Fraction(1)
            for rule in rules
            if rule.ceiling.mode != "shadow" and rule.ceiling.per != "minute" and not rule.until
            for dimension, limit in rule.ceiling.limits.items()
        ),
        default=Fraction(0),
    )


def steps_due(task_type: TaskType, share: Fraction) -> int:
    return sum(step.at <= share for step in task_type.degrade)
