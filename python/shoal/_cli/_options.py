"""A recipe's command line: one flag for each field of its options, over a config file."""

import argparse
import os
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, TypeVar

from shoal.recipes import BadInput
from shoal.recipes._config import read_config
from shoal.recipes._options import Settings, about, choices, flag, kind, several, takes_several
from shoal.recipes._output import OPTIONS_FILE

S = TypeVar("S", bound=Settings)


class _OneFile(argparse.Action):
    """For a file that would otherwise go unread, since the last of a repeated flag wins."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        if (first := getattr(namespace, self.dest)) not in (None, value):
            parser.error(f"{option} takes one file, and got {first} and {value}. Join them into one")
        setattr(namespace, self.dest, value)


def add_options(parser: argparse.ArgumentParser, recipe: type[Settings]) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        action=_OneFile,
        metavar="FILE",
        help="options in TOML, YAML or JSON; flags win",
    )
    for setting in fields(recipe):
        name, text = flag(setting.name), _help(setting).replace("%", "%%")
        if kind(setting) is bool:
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=text)
        elif choices(setting):
            parser.add_argument(name, type=str.casefold, choices=choices(setting), help=text)
        else:
            metavar = about(setting).metavar or ("N" if kind(setting) is int else "X")
            action: Any = (
                "append" if takes_several(setting) else _OneFile if name.endswith("-data") else "store"
            )
            parse = str if kind(setting) is dict else kind(setting)
            parser.add_argument(name, type=parse, action=action, metavar=metavar, help=text)


def read_options(arguments: argparse.Namespace, recipe: type[S]) -> S:
    """Flags come first, then the config file, then the options of the run that is resumed."""
    values = read_config(arguments.config, recipe) if arguments.config else {}
    flags = {setting.name: getattr(arguments, setting.name) for setting in fields(recipe)}
    values |= {name: value for name, value in flags.items() if value is not None}
    if (values.get("resume") or values.get("resume_step")) and values.get("out"):
        saved = values["out"].expanduser() / OPTIONS_FILE
        if saved.is_file():
            values = _saved_options(saved, recipe, values) | values
    return recipe(**values)


def _saved_options(file: Path, recipe: type[Settings], given: dict[str, Any]) -> dict[str, Any]:
    saved = read_config(file, recipe)
    for setting in fields(recipe):
        if about(setting).formerly is not None:
            saved.setdefault(setting.name, about(setting).formerly)
        if about(setting).is_code and setting.name not in given:
            for value in several(saved.get(setting.name)):
                _refuse_others_code(file, flag(setting.name), value)
    return saved


def _refuse_others_code(saved: Path, option: str, value: str) -> None:
    """Resuming someone's folder must not be enough to run their code."""
    source = value.rpartition(":")[0]
    is_inside = Path(source).expanduser().resolve().is_relative_to(saved.parent.resolve())
    if source and (is_inside or saved.stat().st_uid != os.geteuid()):
        why = "is in the run's folder" if is_inside else "another user chose"
        raise BadInput(f"{saved} would run {source}, which {why}. If you trust it, add {option} {value}")


def _help(setting: Field[Any]) -> str:
    details = about(setting)
    if details.default is None or details.varies:
        return details.text
    if details.default == details.with_data:
        return f"{details.text} (default: {_spell(details.default)})"
    return f"{details.text} (default: {_spell(details.default)}; {_spell(details.with_data)} with --data)"


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)
