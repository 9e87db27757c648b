"""The daemon's settings: flags, then THREEBOOKS_ variables, then the config file.

To add a section, declare a `Section` in a module of its own, give it a field in `model.Settings`
(or in the section that holds it), and list it in docs/configuration.md. Its variables, `${VAR}`
expansion and error messages follow from that. Add its secrets to `environment.SERVING_ONLY`.
"""

from proxy.settings.budgets import KeySettings, TeamSettings
from proxy.settings.errors import ConfigError
from proxy.settings.loading import load_settings
from proxy.settings.model import Settings
from proxy.settings.operations import (
    AlertSettings,
    AllowanceSettings,
    LimitSettings,
    LogSettings,
    MetricSettings,
    RetentionSettings,
    StoreSettings,
    WebhookSettings,
)
from proxy.settings.task_types import TaskTypeSettings
from proxy.settings.upstreams import ModelSettings, UpstreamSettings

__all__ = [
    "AlertSettings",
    "AllowanceSettings",
    "ConfigError",
    "KeySettings",
    "LimitSettings",
    "LogSettings",
    "MetricSettings",
    "ModelSettings",
    "RetentionSettings",
    "Settings",
    "StoreSettings",
    "TaskTypeSettings",
    "TeamSettings",
    "UpstreamSettings",
    "WebhookSettings",
    "load_settings",
]
