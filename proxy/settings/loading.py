"""Puts the settings together from the file, the environment and the flags."""

import os
from pathlib import Path
from typing import Any, Final

from pydantic import ValidationError

from proxy.settings.document import read_document
from proxy.settings.environment import apply_variables, expand_references
from proxy.settings.errors import ConfigError, Origins, Problem
from proxy.settings.model import Settings

#: The settings that name a file or a folder.
PATHS: Final = (("data_dir",), ("price_table",), ("retention", "archive_dir"))


def load_settings(
    config: Path | None, data_dir: Path | None = None, *, need_secrets: bool = True, **flags: object
) -> Settings:
    """Flags that are not None beat THREEBOOKS_ variables, which beat the file.

    Without `need_secrets`, a secret whose variable is unset gets a useless stand-in, so such
    settings must not be used to serve or to send. Raises ConfigError.
    """
    named = config or os.environ.get("THREEBOOKS_CONFIG")
    # Links are not resolved, so that a reload follows one that has been moved.
    origins = Origins(Path(os.path.expanduser(named)).absolute() if named else None)
    values = read_document(origins.path, origins) if origins.path else {}
    apply_variables(values, origins)
    for name, value in {"data_dir": data_dir, **flags}.items():
        if value is not None:
            values[name] = value
            origins.overrides[name,] = f"--{name.replace('_', '-')}"
    expand_references(values, origins, need_secrets=need_secrets)
    _anchor_paths(values, origins)
    try:
        return Settings.from_values(values, origins)
    except Problem as problem:
        told = origins.tell(problem.below, str(problem), secret_key=problem.secret_key)
        raise ConfigError(told) from None
    except ValidationError as error:
        raise origins.explain(error) from None


def _anchor_paths(values: dict[str, Any], origins: Origins) -> None:
    """Start the file's paths from its folder, and all others from the working folder."""
    for location in PATHS:
        holder: Any = values
        for section in location[:-1]:
            holder = holder.get(section) if isinstance(holder, dict) else None
        value = holder.get(location[-1]) if isinstance(holder, dict) else None
        if type(value) is not int and not isinstance(value, str | Path):
            continue
        text = str(value).strip()
        if text and not text.startswith("~"):
            base = origins.path.parent if origins.path and not origins.override_of(location) else ""
            holder[location[-1]] = str(Path(base, text).absolute())
