"""Runs on a Ray cluster. Ray reserves the resources and starts the daemons; no call passes through it."""
