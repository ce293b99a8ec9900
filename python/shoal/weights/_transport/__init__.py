"""The ways that bytes take between ends."""
