"""`shoal grpo`: one flag for each field of the recipe's options."""

import argparse
import dataclasses
import typing

from shoal.recipes import grpo

SUMMARY = "Train a Hugging Face causal language model with GRPO."


def register(parser: argparse.ArgumentParser) -> None:
    for field in dataclasses.fields(grpo.Options):
        flag = "--" + field.name.replace("_", "-")
        kind = next(iter(typing.get_args(field.type)), field.type)  # `Path | None` is parsed as Path
        if kind is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=_help(field))
        else:
            metavar = field.metadata["metavar"]
            parser.add_argument(flag, type=typing.cast(type, kind), metavar=metavar, help=_help(field))


def _help(field: dataclasses.Field[object]) -> str:
    about, default, with_data = (field.metadata[key] for key in ("about", "default", "with_data"))
    if default is None:
        return str(about)
    if default == with_data:
        return f"{about} (default: {_spell(default)})"
    return f"{about} (default: {_spell(default)}; {_spell(with_data)} with --data)"


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)


def run(arguments: argparse.Namespace) -> None:
    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(grpo.Options)}
    grpo.train(grpo.Options(**{name: value for name, value in values.items() if value is not None}))
