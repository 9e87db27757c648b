"""The spellings under which one model may be listed. None of them is a different model."""

import re
from collections.abc import Iterator
from typing import Final
from urllib.parse import unquote

_FAMILIES: Final = {
    "bedrock_converse": "bedrock",
    "vertex_ai_beta": "vertex_ai",
    "azure_text": "azure",
    "cohere_chat": "cohere",
    "ollama_chat": "ollama",
    "amazon-nova": "amazon_nova",
}
#: Prefixes that choose an API, not a model.
_ROUTE: Final = re.compile(r"^(?:responses|converse|converse_like|invoke)/")
#: Google's resource names: `models/x`, `publishers/google/models/x`, `projects/.../models/x`.
_RESOURCE: Final = re.compile(r"^(?:.*/)?models/|^google/")
_BEDROCK_ARN: Final = re.compile(r"^arn:[^/]*:(?:inference-profile|foundation-model)/")
_BEDROCK_GEOGRAPHY: Final = re.compile(r"(global|us|eu|apac|au|jp|ca|in)\.(.+)")


def family(provider: str) -> str:
    """The vendor behind one of litellm's provider names, such as vertex_ai-language-models."""
    if provider.startswith(("vertex_ai-", "fireworks_ai-")):
        return provider.partition("-")[0]
    return _FAMILIES.get(provider, provider.removeprefix("text-completion-"))


def plain_names(vendor: str, model: str) -> list[str]:
    """The name as given, then without the prefixes that only say how to reach the model."""
    bare = model.removeprefix(f"{vendor}/").removeprefix(f"{family(vendor)}/")
    short = _ROUTE.sub("", bare)
    if family(vendor) in ("gemini", "vertex_ai"):
        short = _RESOURCE.sub("", short)
    elif family(vendor) == "bedrock":
        short = _BEDROCK_ARN.sub("", unquote(short))
    return list(dict.fromkeys((model, bare, short.removeprefix("models/"))))


def table_keys(vendor: str, model: str) -> Iterator[str]:
    """Keys to try, the most exact first. The entry's provider has still to be checked."""
    names = plain_names(vendor, model)
    for name in (*names, *_equivalents(family(vendor), names[-1])):
        yield f"{vendor}/{name}"
        yield f"{family(vendor)}/{name}"
        yield name


def _equivalents(vendor: str, name: str) -> Iterator[str]:
    if name.startswith("ft:"):
        # All fine-tunes of one base model have one price: ft:BASE:org:suffix:id.
        yield ":".join(name.split(":")[:2])
    elif vendor == "vertex_ai":
        yield name.removesuffix("@default").removesuffix("@latest")
        yield re.sub(r"-(\d{8})$", r"@\1", name)
        yield name.replace("@", "-")
    elif vendor == "bedrock" and (match := _BEDROCK_GEOGRAPHY.fullmatch(name)):
        if match[1] != "global":
            # Profiles tied to a geography carry a premium that the plain id may lack.
            yield f"us.{match[2]}"
        yield match[2]
    elif vendor == "fireworks_ai":
        yield f"accounts/fireworks/models/{name}"
    elif vendor == "ollama":
        yield name.removesuffix(":latest")
