"""Square the ledger with vendors' own usage and cost exports."""

from ledger.bills.stored import invoice_gaps

__all__ = ["invoice_gaps"]
