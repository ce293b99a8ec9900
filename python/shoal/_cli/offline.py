"""`shoal offline`: one flag for each field of the recipe's options."""

import argparse

from shoal._cli._options import add_options, read_options
from shoal.recipes import offline

SUMMARY = "Train a policy on recorded transitions with Implicit Q-Learning or behaviour cloning."


def register(parser: argparse.ArgumentParser) -> None:
    add_options(parser, offline.Options)


def run(arguments: argparse.Namespace) -> None:
    offline.train(read_options(arguments, offline.Options))
