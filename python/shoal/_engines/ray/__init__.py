"""Runs on a Ray cluster. Ray reserves the resources and starts the stewards; no call passes through it."""
