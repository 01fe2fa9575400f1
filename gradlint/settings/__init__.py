"""What the user has chosen, in settings, comments and baselines, and applying it to a report."""
