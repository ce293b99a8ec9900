"""Pools and queues."""
