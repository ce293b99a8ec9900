"""Runs where verl's metadata gives a version that the adapters do not fit."""

import sys

import verl  # noqa: F401

assert "shoal.integrations.verl.plugin" in sys.modules
assert "verl.checkpoint_engine" not in sys.modules

from verl.checkpoint_engine import CheckpointEngineRegistry  # noqa: E402

import shoal.integrations.verl  # noqa: E402

CheckpointEngineRegistry.new("naive", bucket_size=1)
for use in (
    lambda: CheckpointEngineRegistry.new("shoal", bucket_size=1),
    lambda: shoal.integrations.verl.ShoalWorkerGroup,
):
    try:
        use()
    except shoal.Error as error:
        print(error)
