"""How the daemon runs: its limits, store, retention, alerts, metrics and log."""

import re
from decimal import Decimal
from typing import Annotated, Final, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from ledger.alerts.records import KINDS
from proxy.settings.errors import Problem, suggest
from proxy.settings.values import (
    ANY_CASE,
    Count,
    Days,
    Duration,
    FilePath,
    Listed,
    Name,
    PositiveCount,
    PositiveDuration,
    Secret,
    Section,
    Share,
    Size,
    Word,
    as_http_url,
)

MEBIBYTE: Final = 2**20


class AllowanceSettings(Section):
    """What is held for input that the size of a request does not bound."""

    media: Count = 20_000
    server_tool: Count = 50_000
    stored_state: Count = 100_000
    pro_mode: Count = 50_000
    searches: Count = 10


class LimitSettings(Section):
    default_output_tokens: PositiveCount = 16_384
    min_output_tokens: PositiveCount = 1_024
    min_reasoning_output_tokens: PositiveCount = 4_096
    refusal_status: Annotated[Count, Field(ge=400, le=499)] = 400
    lease_seconds: Annotated[Duration, Field(ge=0.2)] = 30
    max_wait_seconds: Duration = 540
    max_waiters: Count = 10_000
    max_tokens_per_second: PositiveCount = 500
    max_body_bytes: Size = 32 * MEBIBYTE
    max_response_bytes: Size = 256 * MEBIBYTE
    drain_seconds: Duration = 600
    background_seconds: PositiveDuration = 86_400
    allowances: AllowanceSettings = Field(default_factory=AllowanceSettings)


class StoreSettings(Section):
    url: Secret | None = None
    name: Name = "threebooks"
    timeout_seconds: PositiveDuration = 1.5
    wait_replicas: Count = 0
    sync: Annotated[Literal["normal", "full"], ANY_CASE] = "normal"

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: SecretStr) -> SecretStr:
        # Which schemes there are is for the stores to say.
        if not re.match(r"[a-z][a-z0-9+-]*://", url.get_secret_value()):
            raise ValueError("must be an address such as redis://127.0.0.1:6379/0.")
        return url

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if "{" in name or "}" in name:
            raise ValueError("must not have braces, which Redis reads as a hash tag.")
        return name


class RetentionSettings(Section):
    days: Days | None = None
    task_days: Days | None = None
    archive_dir: FilePath | None = None

    @model_validator(mode="after")
    def _check_task_days(self) -> Self:
        if self.task_days is not None and (self.days is None or self.task_days < self.days):
            message = "needs retention.days, and must be at least that: a task's calls go first."
            raise Problem(message, "task_days")
        return self


def _alert_kind(word: str) -> str:
    if word not in KINDS:
        raise ValueError(f"is not a kind of alert. {suggest(word, KINDS)}")
    return word


class WebhookSettings(Section):
    url: Secret
    format: Annotated[Literal["json", "slack"], ANY_CASE] = "json"
    secret: Secret | None = None
    kinds: Listed[Annotated[Word, AfterValidator(_alert_kind)]] | None = None

    @classmethod
    def spell_out(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: SecretStr) -> SecretStr:
        as_http_url(url.get_secret_value())
        return url


class AlertSettings(Section):
    #: In rising order.
    thresholds: Listed[Share] = Field(
        default_factory=lambda: [Decimal("0.5"), Decimal("0.8"), Decimal("1.0")]
    )
    webhooks: list[WebhookSettings] = Field(default_factory=list)
    loop_repeats: Annotated[Count, Field(ge=2)] = 10
    loop_seconds: PositiveDuration = 300

    @field_validator("thresholds")
    @classmethod
    def _sort_thresholds(cls, thresholds: list[Decimal]) -> list[Decimal]:
        if 0 in thresholds:
            raise ValueError("must each be above 0. Write fractions such as 0.8, or 80%.")
        return sorted(set(thresholds))


class MetricSettings(Section):
    max_label_values: PositiveCount = 100
    token: Secret | None = None


class LogSettings(Section):
    level: Annotated[Literal["debug", "info", "warning", "error", "critical"], ANY_CASE] = "info"
    format: Annotated[Literal["text", "json"], ANY_CASE] = "text"
