"""`shoal grpo`."""

import argparse

from shoal._cli._options import add_options, read_options
from shoal.recipes import grpo

SUMMARY = "Train a Hugging Face causal language model with GRPO, Dr. GRPO, DAPO or GSPO."


def register(parser: argparse.ArgumentParser) -> None:
    add_options(parser, grpo.Options)


def run(arguments: argparse.Namespace) -> None:
    grpo.train(read_options(arguments, grpo.Options))
