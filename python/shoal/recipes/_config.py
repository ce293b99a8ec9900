"""Config files: a recipe's options as the top-level keys of TOML, YAML or JSON."""

import contextlib
import json
import re
import tomllib
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from shoal.recipes import BadInput
from shoal.recipes._options import Settings, checked, choices, kind, suggestion
from shoal.recipes._text_file import read_text

VERSION = 1


def read_config(path: Path, recipe: type[Settings]) -> dict[str, Any]:
    """The options that the file sets, checked, by their fields' names."""
    text = read_text(path)
    known = {setting.name: setting for setting in fields(recipe)}
    values: dict[str, Any] = {}
    for key, value in _entries(path, text):
        name = key.strip().casefold().replace("-", "_")
        try:
            if name == "version":
                if value != VERSION:
                    raise BadInput(f"is {value!r}, and this Shoal reads version {VERSION}")
            elif name not in known:
                raise BadInput(f"is not an option{suggestion(name, known)}")
            elif name in values:
                raise BadInput("is set twice")
            else:
                values[name] = checked(known[name], _as_meant(known[name], value))
        except BadInput as error:
            raise BadInput(f"{_place(path, text, key)}: {key!r} {error}") from None
    if not values:
        raise BadInput(f"{path} sets no options")
    return values


def _entries(path: Path, text: str) -> list[tuple[str, object]]:
    """Pairs and not a dict, in which a repeated key would silently win."""
    parsers = {".toml": _toml, ".json": _json, ".yaml": _yaml, ".yml": _yaml}
    if (parse := parsers.get(path.suffix.casefold())) is None:
        raise BadInput(f"{path} is not a config file: its name must end in .toml, .yaml or .json")
    try:
        entries = parse(text)
    except ValueError as error:
        raise BadInput(f"cannot read {path}: {error}{_quoted_line(text, str(error))}") from None
    if not isinstance(entries, tuple):
        raise BadInput(f"{path} must map options' names to their values")
    return list(entries)


def _quoted_line(text: str, message: str) -> str:
    """The line that a parser's message speaks of, with any invisible character spelt out."""
    if pasted := re.search(r"^[^#\n]*\xa0.*", text, re.MULTILINE):  # YAML only stumbles on the line after
        return f". There is a no-break space in {pasted[0][:80]!r}"
    number = re.search(r"line (\d+)", message)
    line = text.split("\n")[int(number[1]) - 1 :][:1] if number else []
    return f". The line is {line[0][:80]!r}" if any(line) else ""


def _toml(text: str) -> object:
    return tuple(tomllib.loads(text).items())


def _json(text: str) -> object:
    return json.loads(text if text.strip() else "{}", object_pairs_hook=tuple)


def _yaml(text: str) -> object:
    try:
        import yaml
    except ImportError:
        raise ValueError("YAML needs the pyyaml package") from None
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            return () if root is None else None
        return tuple((str(key.value), loader.construct_object(value, deep=True)) for key, value in root.value)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<unicode string>",', "at").split())) from None


def _as_meant(setting: Field[Any], value: object) -> object:
    """YAML reads `1e-5` as text, and people write `1e4` steps, `"true"` and `IQL`."""
    if kind(setting) is dict:
        return _with_dicts(value)
    if isinstance(value, list):
        return [_as_meant(setting, item) for item in value]
    if isinstance(value, str) and (kind(setting) is bool or choices(setting)):
        words = (
            {"true": True, "false": False}
            if kind(setting) is bool
            else {word: word for word in choices(setting)}
        )
        return words.get(value.strip().casefold(), value)
    if isinstance(value, str) and kind(setting) in (int, float):
        with contextlib.suppress(ValueError):
            value = float(value)
    if kind(setting) is int and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _with_dicts(value: object) -> object:
    """In place of the pairs that `_json` gives."""
    if isinstance(value, tuple):
        return {key: _with_dicts(item) for key, item in value}
    return list(map(_with_dicts, value)) if isinstance(value, list) else value


def _place(path: Path, text: str, key: str) -> str:
    found = list(re.finditer(rf"""^[ \t\[{{]*["']?{re.escape(key)}["']?[ \t]*[:=\].]""", text, re.MULTILINE))
    if not found:
        return str(path)
    line = text.count("\n", 0, found[-1].start()) + 1
    return f"{path}, line {line}"
