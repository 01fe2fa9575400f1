"""The runtime engine: it watches training in this process, and writes a record of it."""
