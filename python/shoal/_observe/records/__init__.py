"""Writes and reads a run's folder, and asks its agent how it is."""
