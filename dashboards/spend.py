"""Spend and ceilings. Every replica reports the same balances, so they take max, never sum."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.panels import (
    SHARE,
    USD,
    ZERO_IS_GOOD,
    Panel,
    bars,
    board,
    graph,
    number,
    rate,
    series,
    total,
)

_OWNER = "kind, account, per"
_CEILING = f"{_OWNER}, dimension, mode"
_CEILING_LEGEND = "{{kind}} {{account}}: {{dimension}} ({{per}}, {{mode}})"
_USED = series("account_used_ratio", 'per!="minute"')
_SPEND = series("spend_usd_total")


def _ledger(name: str, per: str) -> str:
    return series(name, 'kind="ledger"', f'per="{per}"')


def _headlines() -> list[Panel]:
    month = f"max({_ledger('account_spent_usd', 'month')})"
    burn = f"max(clamp_min(deriv({_ledger('account_spent_usd', 'ever')}[3h]), 0))"
    left = f"(max({_ledger('account_period_end_timestamp_seconds', 'month')}) - time())"
    return [
        number(
            "Spent today",
            "From receipts, read from the store.",
            USD,
            f"max({_ledger('account_spent_usd', 'day')})",
        ),
        number("Spent this month", "From receipts, read from the store.", USD, month),
        number(
            "Forecast for the month",
            "If the rate of the last three hours goes on.",
            USD,
            f"{month} + {burn} * {left}",
        ),
        number(
            "Held",
            "The worst case of the calls in flight.",
            USD,
            f"max({_ledger('account_held_usd', 'ever')})",
        ),
        number(
            "Unconfirmed",
            "What stands in for missing receipts until they are resolved.",
            USD,
            f"max({_ledger('account_unconfirmed_usd', 'ever')})",
        ),
        number(
            "Paused tasks",
            "Waiting for a person's decision.",
            "short",
            f"max({series('paused_tasks')})",
            ZERO_IS_GOOD,
        ),
    ]


def _ceilings() -> list[Panel]:
    used = f"max by ({_CEILING}) ({_USED})"
    slope = f"max by ({_CEILING}) (clamp_min(deriv({_USED}[3h]), 0))"
    left = f"(max by ({_OWNER}) ({series('account_period_end_timestamp_seconds')}) - time())"
    forecast = f"{used} + {slope} * on ({_OWNER}) group_left () {left}"
    month = series("account_spent_usd", 'kind!="ledger"', 'per="month"')
    return [
        bars(
            "Ceilings used",
            "Spent plus unconfirmed, for the ledger, teams and keys.",
            SHARE,
            (f"topk(20, {used})", _CEILING_LEGEND),
            "No ceilings",
        ),
        bars(
            "Forecast at the end of the period",
            "If the rate of the last three hours goes on.",
            SHARE,
            (f"topk(20, {forecast})", _CEILING_LEGEND),
            "No ceilings with a period",
        ),
        graph(
            "Ceilings over time",
            "Each falls to zero when its period starts.",
            SHARE,
            (used, _CEILING_LEGEND),
        ),
        bars(
            "Teams and keys this month",
            "A team's spend includes its keys'.",
            USD,
            (f"topk(20, max by (kind, account) ({month}))", "{{kind}} {{account}}"),
            "No teams or keys",
        ),
    ]


def _burn() -> list[Panel]:
    model = "{{vendor}} {{model_version}}"
    return [
        graph(
            "Burn rate by model",
            "Dollars an hour.",
            USD,
            (f"3600 * {rate('vendor, model_version', _SPEND)}", model),
            stacked=True,
        ),
        graph(
            "Burn rate by task type",
            "Dollars an hour.",
            USD,
            (f"3600 * {rate('task_type', _SPEND)}", "{{task_type}}"),
            stacked=True,
        ),
        bars(
            "Spend by model",
            "Over the time range. For exact figures, run `threebooks report`.",
            USD,
            (f"{total('vendor, model_version', _SPEND)} > 0", model),
        ),
        graph(
            "Tokens billed",
            "Tokens a second, in classes that do not overlap.",
            "short",
            (rate("class", series("billed_tokens_total")), "{{class}}"),
            stacked=True,
        ),
    ]


def _decisions() -> list[Panel]:
    refusals = rate("code, kind, dimension", series("refusals_total"))
    steps = rate("task_type, step", series("degrade_steps_total"))
    shadow = rate("action, kind", series("shadow_decisions_total"))
    return [
        graph(
            "Refusals",
            "Calls a minute. A refusal costs nothing.",
            "short",
            (f"60 * {refusals}", "{{code}}: {{kind}} {{dimension}}"),
            span=8,
        ),
        graph(
            "Degrade steps",
            "Calls a minute made under each step.",
            "short",
            (f"60 * {steps}", "{{task_type}}: {{step}}"),
            span=8,
        ),
        graph(
            "Shadow decisions",
            "What shadow ceilings would have done, a minute.",
            "short",
            (f"60 * {shadow}", "{{action}} ({{kind}})"),
            span=8,
        ),
    ]


def build() -> Dashboard:
    sections = {
        "Now": _headlines(),
        "Ceilings": _ceilings(),
        "Burn rate": _burn(),
        "What ceilings did": _decisions(),
    }
    return board("spend", "spend and ceilings", sections)
