"""Where a run's hosts come from."""
