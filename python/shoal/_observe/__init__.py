"""Looks at a run from outside, through its agent or what it left on disk."""
