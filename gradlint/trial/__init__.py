"""Training a model that has no script, for a few steps."""
