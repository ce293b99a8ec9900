"""Chaos over a whole asynchronous run of `shoal grpo`."""
