"""What all parts share: the record, findings, the catalog of rules, and the facts. Standard library only."""
