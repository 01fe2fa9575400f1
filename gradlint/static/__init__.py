"""The static engine: an abstract interpreter that reads code, runs none of it, and writes a record of it."""
