"""Where calls go: vendors' endpoints, and the names of models."""

import re
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any, Final, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    SecretStr,
    field_validator,
    model_validator,
)

from proxy.settings.errors import Problem
from proxy.settings.values import (
    ANY_CASE,
    Count,
    HeaderName,
    Listed,
    Name,
    PositiveDuration,
    Secret,
    Section,
    Share,
    Text,
    Word,
    as_http_url,
)

RETRIES_MAX: Final = 5

#: Any provider name is allowed, but a slip in one of these would pick the wrong API and prices.
_COMMON_VENDORS: Final = ("openai", "azure", "anthropic", "gemini", "vertex_ai", "bedrock")

Api = Literal["chat", "responses", "messages", "embeddings", "completions"]
Retries = Annotated[Count, Field(le=RETRIES_MAX)]


def _vendor(word: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", word):
        raise ValueError("must be a litellm provider name, such as openai or anthropic.")
    if word not in _COMMON_VENDORS and (near := get_close_matches(word, _COMMON_VENDORS, 1, 0.8)):
        raise ValueError(f"is not a vendor. Did you mean {near[0]}?")
    return word


def _base_url(text: str) -> str:
    if "@" in as_http_url(text).netloc:
        raise ValueError("must not hold credentials. Use api_key or headers.")
    if "?" in text or "#" in text:
        raise ValueError("must not have a query or a fragment. For Azure, set api_version.")
    return text.rstrip("/")


def _plain(value: Any) -> Any:
    """What litellm can put in JSON. None of this is money, so decimals may become floats."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    return float(value) if isinstance(value, Decimal) else value


class SecretParams(dict[str, Any]):
    """A dict, ready for `**`, that does not show its values."""

    def __repr__(self) -> str:
        return repr(dict.fromkeys(self, "**********"))


def _params(value: object) -> SecretParams:
    if not isinstance(value, dict):
        raise ValueError("must be a mapping, such as {aws_region_name: us-east-1}.")
    return SecretParams(_plain(value))


class UpstreamSettings(Section):
    name: Name | None = None
    vendor: Annotated[Word, AfterValidator(_vendor)]
    base_url: Annotated[Text, AfterValidator(_base_url)] | None = None
    api_key: Secret | None = None
    models: Listed[Text] = Field(default_factory=lambda: ["*"])
    timeout_seconds: PositiveDuration = 600
    on_disconnect: Annotated[Literal["cancel", "drain"], ANY_CASE] | None = None
    discount: Share = Decimal(0)
    region: Text | None = None
    api_version: Text | None = None
    headers: dict[HeaderName, Secret] = Field(default_factory=dict)
    apis: Listed[Annotated[Api, ANY_CASE]] | None = None
    #: Left out of dumps, which would not mask it.
    params: Annotated[dict[str, Any], PlainValidator(_params)] = Field(
        default_factory=SecretParams, exclude=True
    )
    retries: Retries = 0
    count_tokens: bool = True

    @field_validator("discount")
    @classmethod
    def _check_discount(cls, discount: Decimal) -> Decimal:
        if discount >= 1:
            raise ValueError("must be below 1. For a tenth off, write 0.1 or 10%.")
        return discount

    @model_validator(mode="after")
    def _check_sign_in(self) -> Self:
        if self.vendor == "vertex_ai" and self.api_key and "/openai" not in (self.base_url or ""):
            raise Problem("is not how Vertex signs in. Use params.vertex_credentials.", "api_key")
        return self


class ModelSettings(Section):
    #: The real model, which makes this entry's name an alias.
    model: Name | None = None
    fallbacks: Listed[Name] = Field(default_factory=list)
    retries: Retries | None = None

    @classmethod
    def spell_out(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value
