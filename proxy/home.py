"""What the daemon and the commands both find from the settings: the store and the admin token."""

import os
import secrets
from pathlib import Path
from typing import Final

from ledger.stores import open_store
from ledger.stores.base import Store
from proxy.settings import ConfigError, Settings

_TOKEN_FILE: Final = "admin_token"


def store_of(settings: Settings, timeout_seconds: float | None = None) -> Store:
    store = settings.store
    return open_store(
        None if store.url is None else store.url.get_secret_value(),
        settings.data_dir,
        name=store.name,
        timeout_seconds=timeout_seconds or store.timeout_seconds,
        wait_replicas=store.wait_replicas,
        sync=store.sync,
    )


def admin_token(settings: Settings) -> str:
    """The configured token, or the data directory's own, which is made on first use."""
    if settings.admin_token is not None:
        return settings.admin_token.get_secret_value()
    path = settings.data_dir / _TOKEN_FILE
    try:
        if not path.exists():
            _create(path)
        token = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ConfigError(
            f"Cannot use {path}: {error.strerror}. Choose another --data-dir."
        ) from None
    if not token:
        raise ConfigError(f"{path} is empty. Delete it, and a new token will be made.")
    return token


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(f"tb_admin_{secrets.token_urlsafe(32)}\n")
    try:
        # A link appears whole or not at all, so processes that start together agree on one token.
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError:
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
