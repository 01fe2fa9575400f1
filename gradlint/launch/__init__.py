"""The parent's side of a probe: starting the script, and collecting what its processes hand in."""
