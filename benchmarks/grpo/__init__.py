"""`shoal grpo` beside TRL."""
