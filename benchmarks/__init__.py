"""Shoal beside Ray, Monarch and the machine's limit. See docs/benchmarks.md."""
