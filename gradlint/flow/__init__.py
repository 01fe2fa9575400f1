"""The abstract interpreter: runs the IR and records what happens to each trainable."""
