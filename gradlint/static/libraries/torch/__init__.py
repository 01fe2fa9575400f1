"""torch. `api` has its functions and classes by name; what each name means is in `rules/facts/torch.toml`."""
