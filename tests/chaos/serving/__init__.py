"""Chaos over pools and queues."""
