"""`shoal offline`: one flag for each field of the recipe's options."""

import argparse
import shlex

from shoal._cli._options import add_options, read_options
from shoal.recipes import BadInput, offline
from shoal.recipes._config import read_config

SUMMARY = "Train a policy on recorded transitions with Implicit Q-Learning or behaviour cloning."


def register(parser: argparse.ArgumentParser) -> None:
    add_options(parser, offline.Options)


def run(arguments: argparse.Namespace) -> None:
    options = read_options(arguments, offline.Options)
    _refuse_saved_module(arguments, options.env)
    offline.train(options)


def _refuse_saved_module(arguments: argparse.Namespace, env: str | None) -> None:
    """A resumed folder may be anyone's, so it cannot be what chooses a module to import."""
    if env is None or ":" not in env or arguments.env:
        return
    if not (arguments.config and "env" in read_config(arguments.config, offline.Options)):
        module = env.partition(":")[0]
        raise BadInput(
            f"resuming this run would import {module}. If you trust it, add --env {shlex.quote(env)}"
        )
