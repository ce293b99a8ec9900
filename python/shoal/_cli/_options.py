"""A recipe's command line: one flag for each field of its options, over a config file."""

import argparse
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, TypeVar

from shoal.recipes._config import read_config
from shoal.recipes._options import Settings, about, choices, flag, kind
from shoal.recipes._output import OPTIONS_FILE

S = TypeVar("S", bound=Settings)


def add_options(parser: argparse.ArgumentParser, recipe: type[Settings]) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="options in TOML, YAML or JSON; flags win"
    )
    for setting in fields(recipe):
        name, text = flag(setting.name), _help(setting).replace("%", "%%")
        if kind(setting) is bool:
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=text)
        elif choices(setting):
            parser.add_argument(name, choices=choices(setting), help=text)
        else:
            metavar = about(setting).metavar or ("N" if kind(setting) is int else "X")
            parser.add_argument(name, type=kind(setting), metavar=metavar, help=text)


def read_options(arguments: argparse.Namespace, recipe: type[S]) -> S:
    """Flags come first, then the config file, then the options of the run that is resumed."""
    values = read_config(arguments.config, recipe) if arguments.config else {}
    flags = {setting.name: getattr(arguments, setting.name) for setting in fields(recipe)}
    values |= {name: value for name, value in flags.items() if value is not None}
    if values.get("resume") and values.get("out"):
        saved = values["out"].expanduser() / OPTIONS_FILE
        if saved.is_file():
            values = read_config(saved, recipe) | values
    return recipe(**values)


def _help(setting: Field[Any]) -> str:
    details = about(setting)
    if details.default is None:
        return details.text
    if details.default == details.with_data:
        return f"{details.text} (default: {_spell(details.default)})"
    return f"{details.text} (default: {_spell(details.default)}; {_spell(details.with_data)} with --data)"


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)
