"""What each kind of torch operation means to lineage and to the ledger."""
