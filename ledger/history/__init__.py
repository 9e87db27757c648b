"""The ledger as a whole: export, import, archive and audit."""
