"""Notice what a person should hear of, and keep it in the store until each webhook has it."""

from ledger.alerts.outbox import pending_count

__all__ = ["pending_count"]
