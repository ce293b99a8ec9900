"""Seeded faults under checked traffic. docs/testing.md describes it."""
