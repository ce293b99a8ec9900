"""`shoal grpo`."""

import argparse

from shoal._cli._options import add_options, read_options
from shoal.recipes import grpo

SUMMARY = "Train a Hugging Face causal language model with GRPO, Dr. GRPO, DAPO, GSPO, CISPO or a teacher."


def register(parser: argparse.ArgumentParser) -> None:
    add_options(parser, grpo.Options)
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything and show what would run, without training"
    )


def run(arguments: argparse.Namespace) -> None:
    start = grpo.dry_run if arguments.dry_run else grpo.train
    start(read_options(arguments, grpo.Options))
