"""The analyzer: `entries` runs code in the `interpreter`, which is `python/` with `libraries/` plugged in."""
