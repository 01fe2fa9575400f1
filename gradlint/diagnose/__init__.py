"""From a record to findings. Each rule is decided here, once, whichever engine wrote the record."""
