"""What the commands share: their options, the ledger that they open, and their output."""

import asyncio
import getpass
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final, TypeVar

import typer
from msgspec import json

if TYPE_CHECKING:
    from ledger.ledger import Ledger
    from proxy.settings import Settings

Result = TypeVar("Result")

Config = Annotated[
    Path | None, typer.Option("--config", "-c", metavar="FILE", help="The config file (YAML).")
]
DataDir = Annotated[
    Path | None, typer.Option("--data-dir", metavar="DIR", help="Where the ledger is kept.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

#: A command has no caller to hurry for.
_STORE_SECONDS: Final = 15


def settings_for_store(config: Path | None, data_dir: Path | None) -> "Settings":
    """The settings of a command that calls no vendor, and so needs no vendor's key."""
    from proxy.settings import load_settings

    return load_settings(config, data_dir, need_secrets=False)


def with_ledger(settings: "Settings", work: Callable[["Ledger"], Awaitable[Result]]) -> Result:
    """Work on the store directly, whether or not a daemon is running."""
    from ledger.ledger import Ledger
    from proxy.home import store_of

    async def run() -> Result:
        ledger = Ledger(store_of(settings, _STORE_SECONDS), settings.policy(), settings.data_dir)
        try:
            await ledger.catch_up()
            return await work(ledger)
        finally:
            await ledger.close()

    return asyncio.run(run())


def actor() -> str:
    """Who is typing, for the entries that record it."""
    try:
        return f"cli:{getpass.getuser()}"
    except (KeyError, OSError):
        return "cli"


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(json.format(json.encode(value), indent=2) + b"\n")
    sys.stdout.buffer.flush()
